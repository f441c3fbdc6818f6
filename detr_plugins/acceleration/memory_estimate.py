"""Estimating the GPU memory of training on fake tensors, which take no memory and little time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from ..detectors.detector import SetPredictionDetector
from ..detectors.masks import get_mask_buffer_shape
from ..matching.targets import TargetMasks, Targets
from ..ops.precision import autocast
from .buckets import COCO_SLOT_COUNT
from .rewrites.compute_model import ComputeModel

CONTEXT_BYTES = 1.25 * 2**30  # CUDA's context, its libraries' workspaces and validation.
# The master weights, the compute models' copies, the moving average, the gradient and two moments.
WEIGHT_COPIES = 6.5
# The reserved memory over the activations saved for the backward pass. It measures 0.7 to 1.2.
ACTIVATION_OVERHEAD = 1.4
# Heads that synchronize with the host cannot run on fake tensors. They save at most as many
# activations as the backbone.
UNMEASURED_HEAD_FACTOR = 2


class MemoryEstimate(NamedTuple):
    fixed_bytes: float
    bytes_per_image: float


def _compute_fake_loss(model: SetPredictionDetector, images: Tensor) -> Tensor:
    """Return a padded batch's total loss, as the tuned step computes it, without reading any value."""
    target_shape = (len(images), COCO_SLOT_COUNT)
    labels = torch.zeros(target_shape, dtype=torch.long)
    boxes = torch.ones(*target_shape, 4)
    targets = Targets(labels, boxes, torch.ones(target_shape, dtype=torch.bool))
    if model.has_instance_masks:
        planes = torch.empty(get_mask_buffer_shape(images, COCO_SLOT_COUNT), dtype=torch.uint8)
        targets = targets._replace(masks=TargetMasks(planes, labels))
    sizes = torch.ones(len(images), 2).long()
    with autocast(images.device, torch.bfloat16, cache=False):
        step = model.compute_matching_costs(images, sizes, targets)
    matches = labels.expand(sum(map(len, step.costs)), -1, -1)
    losses = model.compute_losses(step, matches, torch.ones(3))
    return torch.stack(list(losses.values())).sum()


def _count_saved_bytes(forward: Callable[[], object]) -> int:
    """Return the size of the tensors that `forward` saves for the backward pass."""
    storages = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in storages.values())


def estimate_training_memory(
    model: Any, image_size: tuple[int, int], dtype: torch.dtype
) -> MemoryEstimate:
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    detector = ComputeModel(model.train(), torch.bfloat16, cpu_fast_paths=False).model
    with FakeTensorMode(allow_non_fake_inputs=True):
        images = torch.empty(2, 3, *image_size).contiguous(memory_format=torch.channels_last)
        if isinstance(detector, SetPredictionDetector) and detector.mask_head is None:
            saved_bytes = _count_saved_bytes(lambda: _compute_fake_loss(detector, images))
        else:
            with autocast(images.device, torch.bfloat16, cache=False):
                detector.requires_grad_()
                backbone_bytes = _count_saved_bytes(lambda: detector.extract_feat(images))
            saved_bytes = UNMEASURED_HEAD_FACTOR * backbone_bytes
    dtype_factor = dtype.itemsize / torch.bfloat16.itemsize
    return MemoryEstimate(
        fixed_bytes=CONTEXT_BYTES + WEIGHT_COPIES * weight_bytes,
        bytes_per_image=ACTIVATION_OVERHEAD * dtype_factor * saved_bytes / len(images),
    )


def find_batch_size(
    max_batch_size: int, memory_estimate: MemoryEstimate, gpu_memory_bytes: int
) -> int:
    """Halve `max_batch_size` until it fits. If not even 1 fits, the run then reports what to set."""
    fixed_bytes, bytes_per_image = memory_estimate
    batch_size = max_batch_size
    while batch_size > 1 and fixed_bytes + batch_size * bytes_per_image > gpu_memory_bytes:
        batch_size //= 2
    return batch_size
