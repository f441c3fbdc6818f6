"""Tuned prediction. Images are never padded for speed, so a result does not depend on its batch."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count

import torch
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from ..detectors.detector import SetPredictionDetector
from ..detectors.outputs import NetworkOutput
from ..detectors.samples import group_by_padded_size
from ..heads.box_head import Detections
from ..matching.prediction_sets import PredictionSet
from ..structures.detections import OutputOptions
from .cuda_graphs import CudaGraphRunner, Readback
from .execution_plan import ExecutionPlan
from .preprocessing import copy_images_to_buffer, normalize_images, round_up_size
from .rewrites.compute_model import ComputeModel

MAX_CAPTURED_SHAPES = 64  # After this many, new shapes run eagerly.
CAPTURE_CALL_COUNT = 3  # A capture costs about two eager passes, so rarer shapes run eagerly.
MAX_COUNTED_SHAPES = 4096
# The columns of packed detections, after the four of the relative xyxy box.
SCORE_COLUMN, LABEL_COLUMN, QUERY_COLUMN = range(4, 7)

# The packed detections, and the main prediction set if it has masks.
_PackedOutput = tuple[Tensor, PredictionSet | None]


def _disable_cudnn_attention() -> AbstractContextManager:
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def _pack_detections(detections: Detections) -> Tensor:
    """Return (batch, detections, 7), so that one copy brings all fields to the host."""
    columns = [detections.scores, detections.labels.float(), detections.queries.float()]
    return torch.cat([detections.xyxy_boxes, torch.stack(columns, -1)], -1)


def _unpack_detections(packed: Tensor) -> Detections:
    return Detections(
        scores=packed[..., SCORE_COLUMN].contiguous(),
        labels=packed[..., LABEL_COLUMN].long(),
        xyxy_boxes=packed[..., :4],
        queries=packed[..., QUERY_COLUMN].long(),
    )


class TunedPrediction:
    """Replaces `val_step` and `test_step`. Its results are on the host."""

    def __init__(self, detector: SetPredictionDetector, plan: ExecutionPlan) -> None:
        self.compute_model = ComputeModel(detector.eval(), plan.dtype, plan.attention_backend)
        self._size_divisor = self.compute_model.model.data_preprocessor.pad_size_divisor
        self._call_counts: Counter[tuple] = Counter()
        self.apply_plan(plan)

    def apply_plan(self, plan: ExecutionPlan) -> None:
        """Switch to the attention backend and the CUDA graphs of `plan`. The dtype cannot change."""
        self.compute_model.set_attention_backend(plan.attention_backend)
        self.runner = CudaGraphRunner(self.compute_model.device, plan.prediction_graphs)
        self._call_counts.clear()

    @torch.no_grad()
    def __call__(self, data: dict, output: OutputOptions | None = None) -> list[DetDataSample]:
        samples = [sample.new() for sample in data["data_samples"]]
        for sample, image in zip(samples, data["inputs"], strict=True):
            sample.set_metainfo({"pad_shape": round_up_size(image.shape[1:], self._size_divisor)})
        groups = list(group_by_padded_size(samples).values())
        if len(groups) > 1:  # Each batch size of each image size would need its own graph.
            groups = [[index] for index in range(len(samples))]
        for indices in groups:
            images = [data["inputs"][index] for index in indices]
            self._predict_group(images, [samples[index] for index in indices], output)
        return [sample.cpu() if "pred_panoptic_seg" in sample else sample for sample in samples]

    @torch.no_grad()
    def launch(self, images: Sequence[Tensor]) -> Readback:
        """Start a prediction without masks, for unpadded BGR `images` with the same padded size.

        The result is (batch, detections, 7): a box, and the three columns that are named above.
        """
        image_sizes = [tuple(image.shape[1:]) for image in images]
        packed, _ = self._run_network(*self._fill_input_buffers(images, image_sizes))
        return Readback(packed)

    def _predict_group(
        self, images: list[Tensor], samples: list[DetDataSample], output: OutputOptions | None
    ) -> None:
        """Add predictions to `samples`, whose images all have the same padded size."""
        image_sizes = [tuple(sample.img_shape[:2]) for sample in samples]
        packed, main_set = self._run_network(*self._fill_input_buffers(images, image_sizes))
        detections = _unpack_detections(packed.to("cpu", copy=True))
        self.compute_model.model.attach_results(
            detections, main_set, samples, samples[0].pad_shape, output=output
        )

    def _fill_input_buffers(
        self, images: Sequence[Tensor], image_sizes: list[tuple[int, ...]]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the padded batch, and `image_sizes` on the device unless no image is padded."""
        padded_size = round_up_size(images[0].shape[1:], self._size_divisor)
        batch = copy_images_to_buffer(self.runner, self.runner.upload(images), padded_size)
        if set(image_sizes) == {padded_size}:
            return batch, None
        (sizes,) = self.runner.upload([torch.tensor(image_sizes)])
        return batch, self.runner.copy_to_buffer("sizes", sizes)

    def _run_network(self, images: Tensor, sizes: Tensor | None) -> _PackedOutput:
        key = (images.shape, images.dtype, sizes is None)
        function = partial(self._detect_into_buffers, images, sizes)
        if key in self.runner or self._should_capture_graph(key):
            return self.runner.run(key, function)
        return function()

    def _should_capture_graph(self, key: tuple) -> bool:
        """Count a call with `key`, and return whether that shape is now worth a graph."""
        if len(self._call_counts) >= MAX_COUNTED_SHAPES:
            self._call_counts.clear()
        self._call_counts[key] += 1
        is_frequent = self._call_counts[key] >= CAPTURE_CALL_COUNT
        return is_frequent and len(self.runner) < MAX_CAPTURED_SHAPES

    def detect_objects(
        self, images: Tensor, sizes: Tensor | None
    ) -> tuple[Detections, NetworkOutput]:
        model = self.compute_model.model
        # cuDNN's attention would plan again for each image size.
        with self.compute_model.autocast(), _disable_cudnn_attention():
            return model.detect(normalize_images(model.data_preprocessor, images, sizes), sizes)

    def _detect_into_buffers(self, images: Tensor, sizes: Tensor | None) -> _PackedOutput:
        detections, output = self.detect_objects(images, sizes)
        packed = self.runner.copy_to_buffer("detections", _pack_detections(detections))
        buffer_names = (f"main {index}" for index in count())
        main_set = tree_map_only(
            Tensor,
            lambda tensor: self.runner.copy_to_buffer(next(buffer_names), tensor),
            output.main.masks and output.main,
        )
        return packed, main_set
