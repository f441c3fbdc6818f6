"""Counts multiply-adds, which the papers call FLOPs.

Counted: convolutions, matrix products, attention, and bilinear sampling (4 per channel and sample,
and 1 for its weight). Not counted: norms, activations, RoI pooling and post-processing.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from mmcv.ops import MultiScaleDeformableAttention
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ..layers.deformable_attention import DeformableAttention
from ..layers.deformable_convolution import DeformableConv
from ..layers.depatch import DePatch

_SAMPLING_MODULES = DeformableAttention, MultiScaleDeformableAttention, DePatch, DeformableConv


def _count_attention_flops(
    query_shape: tuple, key_shape: tuple, value_shape: tuple, *_: Any, **__: Any
) -> int:
    return 2 * math.prod(query_shape[:-1]) * key_shape[-2] * (query_shape[-1] + value_shape[-1])


def _count_sampling_multiply_adds(module: Any, output: Any) -> int:
    if isinstance(module, DePatch):
        return 4 * math.prod(output[0].shape[:2]) * module.projection.in_features
    if isinstance(module, DeformableConv):
        return 5 * 9 * output.numel()
    points_per_head = module.attention_weights.out_features // module.num_heads
    return 5 * output.numel() * points_per_head


def count_multiply_adds(model: nn.Module, run_model: Callable[[], object]) -> int:
    """Return the multiply-adds of one call of `run_model`, which runs `model`."""
    sampling_counts = []

    def record_sampling(module: nn.Module, inputs: tuple, output: Any) -> None:
        sampling_counts.append(_count_sampling_multiply_adds(module, output))

    cpu_attention_ops = (
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
        torch.ops.detr_plugins.dense_attention,
    )
    formulas = dict.fromkeys(cpu_attention_ops, _count_attention_flops)
    with ExitStack() as stack:
        # torch's fast path for nn.MultiheadAttention is one op that the counter has no formula for.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # The counter's hooks fail on views of trainable parameters.
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for module in model.modules():
            if isinstance(module, _SAMPLING_MODULES):
                stack.enter_context(module.register_forward_hook(record_sampling))
        counter = stack.enter_context(FlopCounterMode(display=False, custom_mapping=formulas))
        run_model()
    return counter.get_total_flops() // 2 + sum(sampling_counts)
