"""Parity of an ONNX file with PyTorch: the graph on padded batches, then one image end to end."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..acceleration.preprocessing import round_up_size
from ..errors import InputError
from ..layers.basic import Float32Linear
from ..structures.detections import OutputOptions
from .comparison import (
    TOLERANCES,
    ImageOutputs,
    compute_differences,
    find_matches,
    make_input_noise,
    split_by_image,
)
from .engine import Engine, PreprocessedImage
from .export_ties import TopKReplay
from .preprocessing import ImagePreprocessor
from .torch_engine import TorchEngine

_BATCH_IMAGE_SIZES = [[(352, 416), (300, 330)], [(288, 480)], [(448, 320), (400, 250), (333, 320)]]
_END_TO_END_IMAGE_SIZE = (217, 479)

type RunFunction = Callable[[np.ndarray], list[ImageOutputs]]


def find_fp16_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that an fp16 export runs in fp16, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.BatchNorm2d))
        and not isinstance(layer, Float32Linear)
    }


def make_example_batch(
    sizes: Sequence[tuple[int, int]], padded_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the graph's inputs `images` and `sizes`, for smooth, seeded random images."""
    generator = torch.Generator().manual_seed(len(sizes))
    coarse_images = torch.rand(len(sizes), 3, 9, 9, generator=generator)
    return 255 * F.interpolate(coarse_images, padded_size, mode="bilinear"), torch.tensor(sizes)


def _check_fp16_range(name: str, layer: nn.Module, inputs: tuple, output: Tensor) -> None:
    """Detect overflow, which ONNX Runtime hides on a CPU by computing most fp16 nodes in fp32."""
    max_value = max(float(tensor.abs().max()) for tensor in (inputs[0], output))
    if max_value > torch.finfo(torch.float16).max:
        raise InputError(f"{name} reaches {max_value:.3g}, which overflows fp16. Export in fp32.")


def _compare_outputs(
    run_reference: RunFunction, images: np.ndarray, outputs: list[ImageOutputs], precision: str
) -> list[np.ndarray]:
    """Return each image's differences that are within the tolerance, or raise if too few are.

    `run_reference` already breaks top-k ties as the file did. Rounding can also change a softmax's
    argmax, or the box around a mask. So as many detections may differ as differ in PyTorch itself
    under slight input noise of either sign, but never more than a tenth.
    """
    tolerance = TOLERANCES[precision]
    noise = make_input_noise(images.shape, precision)
    run_with_noise = cache(lambda: [run_reference(images + noise), run_reference(images - noise)])
    accepted_differences = []
    for index, (expected, actual) in enumerate(zip(run_reference(images), outputs, strict=True)):
        differences = compute_differences(expected, actual, tolerance)
        is_mismatch = ~(differences <= tolerance).all(1)
        if is_mismatch.any():
            is_unstable = [
                ~find_matches(expected, noisy_outputs[index], tolerance)
                for noisy_outputs in run_with_noise()
            ]
            if is_mismatch.sum() > min(int(np.sum(is_unstable)), len(is_mismatch) / 10):
                raise RuntimeError(
                    f"The export was not written: at size {images.shape[-2:]}, {is_mismatch.sum()} "
                    f"of its {len(is_mismatch)} detections differ from PyTorch's."
                )
        accepted_differences.append(differences[~is_mismatch])
    return accepted_differences


def _replay_recorded_ties(run_reference: RunFunction, engine: Any, precision: str) -> RunFunction:
    """Wrap `run_reference`, so that it breaks top-k ties as the latest run of `engine` did."""
    topk_indices = engine.runtime.topk_indices

    def run_with_replay(images: np.ndarray) -> list[ImageOutputs]:
        with TopKReplay(topk_indices, TOLERANCES[precision].score):
            return run_reference(images)

    return run_with_replay


def _preprocess_example_image(engine: Engine, size: tuple[int, int]) -> PreprocessedImage:
    images, _ = make_example_batch([size], size)
    image = images[0].permute(1, 2, 0).byte().contiguous().numpy()
    return ImagePreprocessor(engine.metadata.preparation)(image)


def _run_engine(engine: Engine, image: PreprocessedImage, pixels: np.ndarray) -> list[ImageOutputs]:
    """Return the detections without their masks, whose errors show in the scores."""
    (detections,) = engine([image._replace(pixels=pixels)], OutputOptions(use_rle=True))
    return [detections._replace(masks=None)._asdict()]


def _check_padded_batches(model: nn.Module, engine: Any, precision: str) -> list[np.ndarray]:
    def run_model(sizes: Tensor, images: np.ndarray) -> list[ImageOutputs]:
        return split_by_image(model(torch.from_numpy(images), sizes))

    batches = _BATCH_IMAGE_SIZES
    if fixed_size := engine.fixed_size:
        batches = [[fixed_size], [(fixed_size[0] * 3 // 4, fixed_size[1])]]
    differences = []
    for image_sizes in batches:
        padded_size = fixed_size or round_up_size(image_sizes[0], engine.metadata.pad_to_multiple)
        images, sizes = make_example_batch(image_sizes, padded_size)
        outputs = split_by_image(engine.runtime.run(images.numpy(), sizes.numpy()))
        run_reference = _replay_recorded_ties(partial(run_model, sizes), engine, precision)
        differences += _compare_outputs(run_reference, images.numpy(), outputs, precision)
    return differences


def _check_end_to_end(detector: nn.Module, engine: Engine, precision: str) -> None:
    """Let each engine resize the image itself, unless the file's fixed size is not the model's."""
    reference_engine = TorchEngine(detector, "fp32")
    reference_image = _preprocess_example_image(reference_engine, _END_TO_END_IMAGE_SIZE)
    image = _preprocess_example_image(engine, _END_TO_END_IMAGE_SIZE)
    if engine.fixed_size is not None and reference_image.pixels.shape[1:] != engine.fixed_size:
        image = _preprocess_example_image(engine, engine.fixed_size)
        reference_image = image
    outputs = _run_engine(engine, image, image.pixels)
    run_reference = _replay_recorded_ties(
        partial(_run_engine, reference_engine, reference_image), engine, precision
    )
    _compare_outputs(run_reference, reference_image.pixels, outputs, precision)


def check_export(model: Any, engine: Any, precision: str) -> dict[str, float]:
    """Return the largest differences between the `ExportWrapper` `model` and the ONNX `engine`.

    `engine` comes from `open_with_topk_recorder`.
    """
    if precision == "fp16":
        for name, layer in find_fp16_layers(model.detector).items():
            layer.register_forward_hook(partial(_check_fp16_range, name))
    differences = _check_padded_batches(model, engine, precision)
    _check_end_to_end(model.detector, engine, precision)
    names = ["scores", "boxes", *(["masks"] if model.detector.has_instance_masks else [])]
    return dict(zip(names, np.vstack(differences).max(0).tolist(), strict=False))
