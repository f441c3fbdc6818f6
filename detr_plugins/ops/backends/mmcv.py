"""mmcv's compiled CUDA op. It always runs in fp32 or wider: in fp16 it rounds the coordinates."""

import torch
from mmcv import _ext
from torch import Tensor


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    # im2col_step must divide the batch size.
    return _ext.ms_deform_attn_forward(
        value.to(locations.dtype), shapes, starts, locations, weights, im2col_step=len(value)
    )


def backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    output: Tensor,
    grad: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
) -> Tensor:
    value = value.to(locations.dtype)
    grad_value = torch.zeros_like(value)
    _ext.ms_deform_attn_backward(
        value,
        shapes,
        starts,
        locations,
        weights,
        grad.to(locations.dtype),
        grad_value,
        grad_locations.zero_(),
        grad_weights.zero_(),
        im2col_step=len(value),
    )
    return grad_value
