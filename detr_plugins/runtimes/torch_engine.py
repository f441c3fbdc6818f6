"""The `Engine` for PyTorch detectors, built-in or MMDetection's. It hides their data samples."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from ..acceleration.cuda_graphs import CudaGraphRunner, Readback
from ..acceleration.execution_plan import ExecutionPlan, make_prediction_plan
from ..acceleration.prediction import PlainPrediction
from ..acceleration.self_check.background import BackgroundCheck
from ..acceleration.self_check.fallback import needs_self_check
from ..acceleration.tuned_prediction import LABEL_COLUMN, SCORE_COLUMN, TunedPrediction
from ..checkpoints.builder import get_model_metadata, load_detector
from ..compat.allocators import keep_freed_host_memory
from ..detectors.detector import SetPredictionDetector
from ..detectors.samples import extract_detections, extract_segments
from ..errors import InputError
from ..image.decoded_image import DecodedImage
from ..ops import resize
from ..ops.devices import choose_device
from ..structures.detections import ImageDetections, OutputOptions
from .engine import EngineInput, PendingDetections, PreprocessedImage, UnresizedImage

# Results hold this much of uploaded arrays, which saves a copy on the host in each call.
MAX_RETAINED_BYTES = 2**27
MIN_CHARGED_BYTES = 2**20  # For each image, which bounds their number too.


def _make_sample(image: EngineInput) -> DetDataSample:
    metainfo = {
        "ori_shape": image.original_size,
        "img_shape": image.input_size,
        "scale_factor": image.scale_factor,
    }
    return DetDataSample(metainfo=metainfo)


def as_batch(images: Sequence[PreprocessedImage]) -> dict[str, list]:
    """Return `images` in the batch format of MMDetection's data loaders."""
    return {
        "inputs": [torch.from_numpy(image.pixels) for image in images],
        "data_samples": list(map(_make_sample, images)),
    }


def _read_detections(
    readback: Readback, images: Sequence[EngineInput], min_score: float
) -> list[ImageDetections]:
    """Wait for the result of `TunedPrediction.launch`, and convert its boxes to pixels."""
    detections = []
    for packed, image in zip(readback.wait().numpy(), images, strict=True):
        rows = packed[packed[:, SCORE_COLUMN] >= min_score]
        height, width = image.original_size
        boxes = rows[:, :4] * np.array([width, height, width, height], rows.dtype)
        labels = rows[:, LABEL_COLUMN].astype(np.int64)
        detections.append(ImageDetections(boxes, labels, rows[:, SCORE_COLUMN].copy()))
    return detections


def _make_safe_plan(plan: ExecutionPlan) -> ExecutionPlan:
    backend = plan.attention_backend and "reference"
    return replace(plan, attention_backend=backend, prediction_graphs=False, device_resize=False)


class TorchEngine:
    """A `TensorEngine` for a PyTorch model. It is thread-safe, and detects in-place weight updates.

    On a GPU, the second call starts the self-check in the background, so a program with one call
    never runs it. Until it has passed, calls use neither custom kernels nor CUDA graphs.
    """

    fixed_size: tuple[int, int] | None = None

    def __init__(self, detector: Any, precision: str | None) -> None:
        self.detector = detector
        self.metadata = get_model_metadata(detector)
        self.device = next(detector.parameters()).device
        self.on_gpu = self.device.type == "cuda"
        self.plan = replace(
            make_prediction_plan(detector, precision),
            device_resize=resize.supports_device_resize(self.device),
        )
        self._pending_check = None
        if needs_self_check(self.plan, self.device):
            self._pending_check = BackgroundCheck(self.plan, detector)
            self.plan = _make_safe_plan(self.plan)
        if self.plan.tuned_prediction and self.device.type == "cpu":
            keep_freed_host_memory()
        self._step: TunedPrediction | PlainPrediction | None = None
        self._uploader = CudaGraphRunner(self.device, enabled=False)
        self._last_readback: Readback | None = None
        self._retained_bytes: dict[int, int] = {}  # By the id of each live tensor.
        # The compute model shares its other buffers with `detector`, and derives nothing from them.
        float_buffers = filter(torch.is_floating_point, detector.buffers())
        self._weights = [*detector.parameters(), *float_buffers]
        self._weights_version = 0
        self._lock = threading.RLock()

    def __call__(
        self, images: Sequence[PreprocessedImage], output: OutputOptions
    ) -> list[ImageDetections]:
        return self.launch(images, output)()

    def resize_on_host(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        return resize.resize_on_host(pixels, size)

    def can_resize(self, image: UnresizedImage) -> bool:
        """Accept a tensor on a GPU before the self-check has ended, and an array only after that."""
        is_gpu_tensor = self.on_gpu and not image.source.is_on_host
        is_enabled = (is_gpu_tensor and self._pending_check is not None) or self.plan.device_resize
        return is_enabled and resize.fits_device_resize(image.original_size, image.input_size)

    def retain_pixels(self, image: DecodedImage) -> DecodedImage:
        byte_count = image.pixels.nbytes
        if sum(self._retained_bytes.copy().values()) + byte_count > MAX_RETAINED_BYTES:
            return image
        pixels = resize.as_pixel_tensor(image.pixels).to(self.device, non_blocking=True, copy=True)
        self._retained_bytes[id(pixels)] = max(byte_count, MIN_CHARGED_BYTES)
        weakref.finalize(pixels, self._retained_bytes.pop, id(pixels))
        return DecodedImage(pixels, image.is_bgr)

    def launch(self, images: Sequence[EngineInput], output: OutputOptions) -> PendingDetections:
        """Start a prediction. Only a tuned model without masks returns before the GPU has finished."""
        with self._lock:
            step = self._update_step()
            if (
                isinstance(step, TunedPrediction)
                and not self.detector.has_instance_masks
                and len({image.input_size for image in images}) == 1
            ):
                self._last_readback = step.launch(list(map(self._make_input_tensor, images)))
                return partial(_read_detections, self._last_readback, images, output.min_score)
            samples = self._run_step(step, images, output)
        return lambda: [self._convert_sample(sample, output) for sample in samples]

    def predict_samples(
        self, images: Sequence[EngineInput], output: OutputOptions
    ) -> list[DetDataSample]:
        """Return the model's data samples, on the host."""
        with self._lock:
            return self._run_step(self._update_step(), images, output)

    def run_self_check(self) -> None:
        """Wait for the self-check, and switch to the fastest plan that passes it."""
        with self._lock:
            check = self._pending_check
            if check is None:
                return
            check.start()
        check.wait()
        with self._lock:
            self._apply_verified_plan()

    def _run_step(
        self,
        step: TunedPrediction | PlainPrediction,
        images: Sequence[EngineInput],
        output: OutputOptions,
    ) -> list[DetDataSample]:
        options = {"output": output} if isinstance(self.detector, SetPredictionDetector) else {}
        inputs = list(map(self._make_input_tensor, images))
        return step({"inputs": inputs, "data_samples": list(map(_make_sample, images))}, **options)

    def _make_input_tensor(self, image: EngineInput) -> Tensor:
        """Return (3, *input_size) BGR pixels."""
        if isinstance(image, PreprocessedImage):
            return torch.from_numpy(image.pixels)
        pixels = resize.as_pixel_tensor(image.source.pixels)
        if self._last_readback is not None and self._last_readback.is_pending:
            (pixels,) = self._uploader.upload([pixels])  # It overlaps the running graph.
        elif pixels.device != self.device:
            pixels = pixels.to(self.device, non_blocking=True)
        planes = resize.resize_on_device(pixels, image.input_size, image.antialias)
        return planes if image.source.is_bgr else planes.flip(0)

    def _apply_verified_plan(self) -> None:
        if self._pending_check is None or self._pending_check.verified_plan is None:
            return
        self.plan = self._pending_check.verified_plan
        self._pending_check = None
        if isinstance(self._step, TunedPrediction) and self.plan.tuned_prediction:
            self._step.apply_plan(self.plan)
        else:
            self._step = None

    def _update_step(self) -> TunedPrediction | PlainPrediction:
        """Return the prediction step for the current plan and weights."""
        if self._last_readback is not None:  # Another thread may have launched on another stream.
            self._last_readback.block_current_stream()
        if self._pending_check is not None and self._step is not None:
            self._pending_check.start()
            self._apply_verified_plan()
        weights_version = sum(map(attrgetter("_version"), self._weights))
        if self._step is None:
            step_type = TunedPrediction if self.plan.tuned_prediction else PlainPrediction
            self._step = step_type(self.detector, self.plan)
        elif isinstance(self._step, TunedPrediction) and weights_version != self._weights_version:
            self._step.compute_model.reload_weights()
        self._weights_version = weights_version
        return self._step

    def _convert_sample(self, sample: DetDataSample, output: OutputOptions) -> ImageDetections:
        detections = extract_detections(sample).filter_by_score(output.min_score)
        detections = detections._replace(
            segments=extract_segments(sample, len(self.metadata.classes))
        )
        return detections.encode_masks() if output.use_rle else detections


def open_torch_engine(
    weights: Any, config: Any, device: str | None, precision: str | None
) -> TorchEngine:
    """Return the engine for a checkpoint, or for a detector that is already built."""
    if not isinstance(weights, torch.nn.Module):
        return TorchEngine(load_detector(config, weights, device), precision)
    is_other_device = device and choose_device(device) != next(weights.parameters()).device
    if config is not None or is_other_device:
        raise InputError("A detector has its config and device already. Omit config and device.")
    return TorchEngine(weights, precision)
