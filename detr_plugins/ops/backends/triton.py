"""Launches the Triton kernels of deformable attention."""

import operator
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import triton_kernels

# Tile height, tile width and warp count for 32 channels and 4 points, tuned on Hopper.
TILE_CONFIGS = {
    "forward_kernel": (2, 4, 1),
    "sample_grad_kernel": (2, 4, 1),
    "value_grad_kernel": (4, 4, 1),
}
WINDOWLESS_VALUE_GRAD_CONFIG = (4, 4, 4)
WINDOW_SIZE = 8  # The edge of the square of pixels whose gradient is summed on chip.
MAX_TILE_PROGRAMS = 65535  # CUDA's limit on a grid's second dimension.


class KernelConstants(NamedTuple):
    """What a kernel is compiled for. `block_*` are sizes rounded up to a power of two."""

    num_heads: int
    head_dim: int
    num_levels: int
    num_points: int
    is_anchored: bool
    queries_are_pixels: bool
    location_stride: int
    weight_stride: int
    block_channels: int
    block_points: int
    block_samples: int
    tile_height: int
    tile_width: int
    window_size: int  # 0 without a window


@cache
def choose_kernel_config(
    kernel_name: str,
    num_heads: int,
    head_dim: int,
    num_levels: int,
    num_points: int,
    is_anchored: bool,
    queries_are_pixels: bool,
    has_tensor_cores: bool,
) -> tuple[KernelConstants, int]:
    """Return a kernel's constants and its number of warps."""
    block_channels = next_power_of_2(head_dim)
    block_points = next_power_of_2(num_points)
    is_value_grad = kernel_name == "value_grad_kernel"
    uses_window = (
        is_value_grad and queries_are_pixels and has_tensor_cores and 16 <= block_channels <= 64
    )
    if is_value_grad and not uses_window:
        tile_height, tile_width, num_warps = WINDOWLESS_VALUE_GRAD_CONFIG
    else:
        tile_height, tile_width, num_warps = TILE_CONFIGS[kernel_name]
    if not uses_window:
        # Keep each thread's register count constant, whatever `head_dim` is.
        tile_size = tile_height * tile_width * 128 // (block_channels * block_points)
        tile_size = min(max(tile_size, 1), 64)
        tile_width = min(tile_width, tile_size)
        tile_height = tile_size // tile_width
    sample_count = num_heads * num_levels * num_points
    constants = KernelConstants(
        num_heads,
        head_dim,
        num_levels,
        num_points,
        is_anchored,
        queries_are_pixels,
        location_stride=sample_count * (3 if is_anchored else 2),
        weight_stride=sample_count * (3 if is_anchored else 1),
        block_channels=block_channels,
        block_points=block_points,
        block_samples=next_power_of_2(num_levels * num_points),
        tile_height=tile_height,
        tile_width=tile_width,
        window_size=WINDOW_SIZE if uses_window else 0,
    )
    # Triton 3.6 treats the fields of a constexpr as constants only if each is marked.
    return KernelConstants(*map(tl.constexpr, constants)), num_warps


@cache
def _has_tensor_cores(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _launch_kernel(
    kernel_name: str,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    anchors: Tensor | None,
    *other_tensors: Tensor,
    has_tensor_cores: bool = False,
) -> None:
    batch_size, token_count, num_heads, head_dim = value.shape
    _, query_count, _, num_levels, num_points = weights.shape
    queries_are_pixels = query_count == token_count
    constants, num_warps = choose_kernel_config(
        kernel_name,
        num_heads,
        head_dim,
        num_levels,
        num_points,
        anchors is not None,
        queries_are_pixels,
        has_tensor_cores,
    )
    tile_count = cdiv(query_count, operator.index(constants.tile_height * constants.tile_width))
    if queries_are_pixels:
        # Edge tiles are partly empty. Programs loop over tiles, so an underestimate only costs time.
        tile_count += tile_count // 4 + num_levels
    programs_per_tile = num_heads * num_levels if kernel_name == "value_grad_kernel" else num_heads
    grid = (programs_per_tile, min(tile_count, MAX_TILE_PROGRAMS), batch_size)
    launcher: Any = getattr(triton_kernels, kernel_name)[grid]
    with torch.cuda.device_of(value):
        launcher(
            value,
            shapes,
            starts,
            locations,
            weights,
            anchors,
            *other_tensors,
            token_count,
            query_count,
            constants,
            num_warps=num_warps,
            enable_fp_fusion=True,  # Triton warns that this will stop being its default.
            num_stages=1,
        )


def forward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    anchors: Tensor | None = None,
) -> Tensor:
    output = value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
    _launch_kernel("forward_kernel", value, shapes, starts, locations, weights, anchors, output)
    return output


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
    anchors: Tensor | None = None,
) -> Tensor:
    """Fill `grad_locations` and `grad_weights`, and return the gradient of `value`."""
    inputs = (shapes, starts, locations, weights, anchors)
    _launch_kernel("sample_grad_kernel", value, *inputs, output, grad, grad_locations, grad_weights)
    grad_value = torch.zeros_like(value, dtype=torch.float32)  # 16-bit sums lose about 2%.
    has_tensor_cores = _has_tensor_cores(value.device)
    _launch_kernel(
        "value_grad_kernel", grad_value, *inputs, grad, has_tensor_cores=has_tensor_cores
    )
    return grad_value
