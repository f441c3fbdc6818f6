"""Launches the Numba kernels of deformable attention.

Threads divide the images and heads, so no two write the same gradient and results are deterministic.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu_deformable_attention import backward_kernel, forward_kernel
from .cpu_simd import LANES
from .cpu_threads import as_array, run_in_threads


def _launch_per_head(kernel: Callable, shapes: Tensor, value: Tensor, *tensors: Tensor) -> None:
    """Run `kernel` for each image and head. `value` and `tensors` are (batch, rows, heads, ...)."""
    _, token_count, num_heads, _ = value.shape
    interior_masks = [np.pad(np.ones(size, bool), 1).ravel() for size in shapes.tolist()]
    token_rows = np.flatnonzero(np.concatenate(interior_masks))
    level_starts = np.cumsum([0, *map(len, interior_masks)])
    if len(token_rows) != token_count:  # The kernels would access memory out of bounds.
        raise ValueError(
            f"spatial_shapes={shapes.tolist()} do not match the {token_count} tokens of value."
        )
    layout = (shapes.numpy(), token_rows, level_starts)
    calls = [
        (head, *layout, *image_arrays)
        for image_arrays in zip(*map(as_array, (value, *tensors)), strict=True)
        for head in range(num_heads)
    ]
    run_in_threads(kernel, calls)


def _pad_to_lanes(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Pad head_dim to a multiple of `LANES`, and convert to `dtype` unless the tensor is bf16."""
    padding = -tensor.shape[3] % LANES
    padded = F.pad(tensor, (0, padding)) if padding else tensor
    return padded.to(tensor.dtype if tensor.dtype == torch.bfloat16 else dtype).contiguous()


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    head_dim = value.shape[3]
    value = _pad_to_lanes(value, locations.dtype)
    output = value.new_empty(*weights.shape[:2], *value.shape[2:])
    _launch_per_head(forward_kernel, shapes, value, locations, weights, output)
    return output[..., :head_dim].contiguous().flatten(2)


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
    """Fill `grad_locations` and `grad_weights`, and return the gradient of `value`."""
    head_dim = value.shape[3]
    grad = _pad_to_lanes(grad.unflatten(2, value.shape[2:]), locations.dtype)
    value = _pad_to_lanes(value, locations.dtype)
    grad_value = torch.empty_like(value)
    gradients = (grad_value, grad_locations.zero_(), grad_weights.zero_())
    _launch_per_head(backward_kernel, shapes, value, locations, weights, grad, *gradients)
    return grad_value[..., :head_dim].contiguous()
