"""Properties of a model that only building it shows: its stride, and its memory."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.registry import init_default_scope

from ..acceleration.execution_plan import LONG_RUN_GRID, choose_dtype
from ..acceleration.memory_estimate import estimate_training_memory, find_batch_size
from ..acceleration.preprocessing import round_up_size
from ..configuration import accessors
from ..configuration.configs import strip_weight_initialization, uses_set_prediction_detector
from ..data.transforms.augmentations import DEFAULT_BATCH_SCALE_RANGE

MIN_STRIDE = 12  # The effective stride of a feature pyramid.
_PROBE_SIDE = 256  # In pixels.


def build_module(module_config: dict) -> Any:
    """Build a module without loading weights, and without advancing the random generator."""
    init_default_scope("mmdet")
    with torch.random.fork_rng([]):
        return MODELS.build(strip_weight_initialization(module_config))


def fit_batch_size_to_gpu(
    config: Config, max_batch_size: int, scale: Sequence[int], device: torch.device
) -> int:
    """Return a batch size at which training on images of about `scale` fits in GPU memory."""
    max_resize_factor = max(DEFAULT_BATCH_SCALE_RANGE) if accessors.resizes_batches(config) else 1
    size = round_up_size([round(max_resize_factor * side) for side in scale], LONG_RUN_GRID)
    padded_size = round_up_size(size, accessors.get_pad_size_divisor(config))
    dtype = choose_dtype(
        config.get("precision"), device, tunable=uses_set_prediction_detector(config)
    )
    gpu_memory_bytes = torch.cuda.get_device_properties(device).total_memory
    memory_estimate = estimate_training_memory(build_module(config.model), padded_size, dtype)
    return find_batch_size(max_batch_size, memory_estimate, gpu_memory_bytes)


@torch.no_grad()
def measure_finest_stride(config: Config) -> int:
    """Return the stride of the finest backbone feature map that the neck uses, at least `MIN_STRIDE`."""
    backbone = build_module(config.model.backbone)
    if hasattr(backbone, "size_multiple"):  # In MMDetection's backbones, `strides` are per stage.
        strides = backbone.strides
    else:
        backbone.eval()
        size = round_up_size([_PROBE_SIDE] * 2, accessors.get_pad_size_divisor(config))
        images = torch.zeros(1, 3, *size)
        strides = [round(images.shape[3] / level.shape[3]) for level in backbone(images)]
    return max(strides[-1 if config.model.get("mask_head") else 0], MIN_STRIDE)
