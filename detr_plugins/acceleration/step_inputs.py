"""Uploading a training batch into the buffers that the step's graphs read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..detectors.detector import SetPredictionDetector
from ..detectors.masks import get_mask_buffer_shape, get_sample_masks, pack_masks
from ..detectors.samples import check_targets, pack_targets
from ..matching.targets import TargetMasks, Targets
from .buckets import ShapeBuckets
from .cuda_graphs import CudaGraphRunner
from .preprocessing import copy_images_to_buffer


class StepInputs(NamedTuple):
    images: Tensor  # (batch, channels, height, width), before normalization
    sizes: Tensor | None  # (batch, 2) unpadded heights and widths
    targets: Targets
    scalars: Tensor  # The values that change with each step, such as the learning rates.


def upload_step_inputs(
    batch: dict,
    scalars: Sequence[float],
    detector: SetPredictionDetector,
    buckets: ShapeBuckets,
    runner: CudaGraphRunner,
) -> StepInputs:
    """Pad the images and targets to their bucket, and upload everything in one call."""
    samples = batch["data_samples"]
    max_target_count = max(len(sample.gt_instances.labels) for sample in samples)
    targets = pack_targets(samples, buckets.choose_slot_count(max_target_count))
    check_targets(targets, samples, detector.bbox_head.num_classes)
    padded_size = buckets.choose_padded_size(
        batch["inputs"], detector.data_preprocessor.pad_size_divisor
    )
    sizes = [tuple(sample.img_shape[:2]) for sample in samples]
    small_tensors = {
        "labels": targets.labels,
        "boxes": targets.boxes,
        "valid": targets.valid,
        "sizes": torch.tensor(sizes),
        "scalars": torch.tensor(scalars),
    }
    masks = get_sample_masks(samples) if detector.has_instance_masks else []

    uploaded = iter(runner.upload([*small_tensors.values(), *masks, *batch["inputs"]]))
    buffers = {name: runner.copy_to_buffer(name, next(uploaded)) for name in small_tensors}
    masks = [next(uploaded) for _ in masks]
    images = copy_images_to_buffer(runner, list(uploaded), padded_size)
    targets = Targets(buffers["labels"], buffers["boxes"], buffers["valid"])
    if masks:
        shape = get_mask_buffer_shape(images, targets.labels.shape[1])
        planes, plane_indices = pack_masks(masks, runner.get_buffer("masks", shape, torch.uint8))
        plane_indices = runner.copy_to_buffer("plane indices", plane_indices)
        targets = targets._replace(masks=TargetMasks(planes, plane_indices))
    # One graph serves a size with and without padding, so only eager steps can omit the sizes.
    needs_sizes = runner.enabled or set(sizes) != {padded_size}
    return StepInputs(
        images, buffers["sizes"] if needs_sizes else None, targets, buffers["scalars"]
    )
