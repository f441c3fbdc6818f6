"""BatchNorm in training mode with its activation and scalar affine: two passes in each direction.

A channels-last feature map is a (rows, channels) matrix. The first pass writes partial sums over the
rows, a small kernel adds those in a fixed order, and the second pass writes the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..norms import RunningStatistics

RELU = tl.constexpr(1)  # Indices in `norms.ACTIVATIONS`.
SILU = tl.constexpr(2)
TILE_SIZE = 2048
MAX_CHANNEL_BLOCK = 128
MAX_SUM_PROGRAMS = 1024  # Several for each multiprocessor of the largest GPUs.
PARTIAL_BLOCK = tl.constexpr(128)
TOTAL_CHANNEL_BLOCK = tl.constexpr(16)


@triton.jit
def _load_tile(matrix_ptr, row_stride, rows, channels, mask):
    offsets = rows[:, None].to(tl.int64) * row_stride + channels
    return tl.load(matrix_ptr + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_channels(channels, channel_count, moments_ptr, weight_ptr, bias_ptr, eps):
    """Return each channel's mean, inverse standard deviation, weight and bias."""
    mask = channels < channel_count
    variance = tl.load(moments_ptr + channel_count + channels, mask, other=1.0)
    return (
        tl.load(moments_ptr + channels, mask, other=0.0),
        tl.rsqrt(variance + eps),
        tl.load(weight_ptr + channels, mask, other=0.0),
        tl.load(bias_ptr + channels, mask, other=0.0),
    )


@triton.jit
def _apply_activation(z, ACTIVATION: tl.constexpr):
    """Return the activation and its derivative."""
    if ACTIVATION == RELU:
        return tl.where(z < 0, 0.0, z), tl.where(z > 0, 1.0, 0.0)
    if ACTIVATION == SILU:
        sigmoid = tl.sigmoid(z)
        return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
    return z, tl.full(z.shape, 1.0, tl.float32)


@triton.jit
def _store_partial(partial_ptr, index, values, channels, channel_count):
    """Write this program's row of `index` in the (sums, programs, channels) partial sums."""
    row = index * tl.num_programs(0) + tl.program_id(0)
    tl.store(
        partial_ptr + row * channel_count + channels, tl.sum(values, 0), channels < channel_count
    )


@triton.jit
def _add_partials(partial_ptr, index, partial_count, channels, channel_count):
    totals = tl.zeros([PARTIAL_BLOCK, TOTAL_CHANNEL_BLOCK], tl.float32)
    for start in range(0, partial_count, PARTIAL_BLOCK):
        rows = start + tl.arange(0, PARTIAL_BLOCK)
        mask = (rows[:, None] < partial_count) & (channels < channel_count)
        totals += _load_tile(
            partial_ptr, channel_count, index * partial_count + rows, channels, mask
        )
    return tl.sum(totals, 0)


@triton.jit
def _load_origin(x_ptr, row_count, channels, channel_count):
    """Return the middle row. Sums around one of the values lose little to cancellation."""
    row_ptr = x_ptr + tl.cast(row_count // 2, tl.int64) * channel_count
    return tl.load(row_ptr + channels, channels < channel_count, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def sum_moments(
    x_ptr, partial_ptr, row_count, channel_count, ROWS: tl.constexpr, CHANNELS: tl.constexpr
):
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    origin = _load_origin(x_ptr, row_count, channels, channel_count)
    sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    squares = tl.zeros([ROWS, CHANNELS], tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = (rows[:, None] < row_count) & (channels < channel_count)
        shifted = tl.where(
            mask, _load_tile(x_ptr, channel_count, rows, channels, mask) - origin, 0.0
        )
        sums += shifted
        squares += shifted * shifted
    _store_partial(partial_ptr, 0, sums, channels, channel_count)
    _store_partial(partial_ptr, 1, squares, channels, channel_count)


@triton.jit(do_not_specialize=["partial_count", "row_count"])
def finish_moments(
    x_ptr, partial_ptr, moments_ptr, running_mean_ptr, running_var_ptr, batch_count_ptr,
    momentum, partial_count, row_count, channel_count,
):  # fmt: skip
    channels = tl.program_id(0) * TOTAL_CHANNEL_BLOCK + tl.arange(0, TOTAL_CHANNEL_BLOCK)
    mask = channels < channel_count
    shift = _add_partials(partial_ptr, 0, partial_count, channels, channel_count) / row_count
    square = _add_partials(partial_ptr, 1, partial_count, channels, channel_count) / row_count
    mean = _load_origin(x_ptr, row_count, channels, channel_count) + shift
    variance = square - shift * shift
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(moments_ptr + channels, mean, mask)
    tl.store(moments_ptr + channel_count + channels, variance, mask)

    running_mean = tl.load(running_mean_ptr + channels, mask)
    running_var = tl.load(running_var_ptr + channels, mask)
    batch_count = tl.load(batch_count_ptr)
    tl.debug_barrier()  # Several warps hold each value, and all must read it before one writes.
    unbiased_variance = variance * row_count / (row_count - 1)
    tl.store(running_mean_ptr + channels, running_mean + momentum * (mean - running_mean), mask)
    tl.store(
        running_var_ptr + channels, running_var + momentum * (unbiased_variance - running_var), mask
    )
    tl.store(batch_count_ptr, batch_count + 1, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["row_count"])
def compute_output(
    x_ptr, y_ptr, moments_ptr, weight_ptr, bias_ptr, affine_ptr, eps, row_count, channel_count,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask = (rows[:, None] < row_count) & (channels < channel_count)
    mean, inverse_std, weight, bias = _load_channels(
        channels, channel_count, moments_ptr, weight_ptr, bias_ptr, eps
    )
    normalized = (_load_tile(x_ptr, channel_count, rows, channels, mask) - mean) * inverse_std
    y, _ = _apply_activation(normalized * weight + bias, ACTIVATION)
    if affine_ptr is not None:
        y = y * tl.load(affine_ptr) + tl.load(affine_ptr + 1)
    tl.store(y_ptr + rows[:, None].to(tl.int64) * channel_count + channels, y, mask)


@triton.jit(do_not_specialize=["row_count"])
def sum_gradients(
    x_ptr, grad_ptr, grad_stride, partial_ptr, moments_ptr, weight_ptr, bias_ptr, affine_ptr, eps,
    row_count, channel_count, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mean, inverse_std, weight, bias = _load_channels(
        channels, channel_count, moments_ptr, weight_ptr, bias_ptr, eps
    )
    weight_sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    bias_sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    scale_sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    shift_sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = (rows[:, None] < row_count) & (channels < channel_count)
        grad = _load_tile(grad_ptr, grad_stride, rows, channels, mask)
        normalized = (_load_tile(x_ptr, channel_count, rows, channels, mask) - mean) * inverse_std
        activated, slope = _apply_activation(normalized * weight + bias, ACTIVATION)
        weight_sums += grad * slope * normalized
        bias_sums += grad * slope
        scale_sums += grad * activated
        shift_sums += grad
    scale = 1.0
    if affine_ptr is not None:
        scale = tl.load(affine_ptr)
        _store_partial(partial_ptr, 2, scale_sums, channels, channel_count)
        _store_partial(partial_ptr, 3, shift_sums, channels, channel_count)
    _store_partial(partial_ptr, 0, weight_sums * scale, channels, channel_count)
    _store_partial(partial_ptr, 1, bias_sums * scale, channels, channel_count)


@triton.jit(do_not_specialize=["partial_count"])
def finish_gradients(partial_ptr, total_ptr, partial_count, channel_count):
    channels = tl.program_id(0) * TOTAL_CHANNEL_BLOCK + tl.arange(0, TOTAL_CHANNEL_BLOCK)
    index = tl.program_id(1)
    totals = _add_partials(partial_ptr, index, partial_count, channels, channel_count)
    tl.store(total_ptr + index * channel_count + channels, totals, channels < channel_count)


@triton.jit(do_not_specialize=["row_count"])
def compute_input_gradient(
    x_ptr, grad_ptr, grad_stride, grad_x_ptr, total_ptr, moments_ptr, weight_ptr, bias_ptr, affine_ptr,
    eps, row_count, channel_count, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask = (rows[:, None] < row_count) & (channels < channel_count)
    mean, inverse_std, weight, bias = _load_channels(
        channels, channel_count, moments_ptr, weight_ptr, bias_ptr, eps
    )
    normalized = (_load_tile(x_ptr, channel_count, rows, channels, mask) - mean) * inverse_std
    _, slope = _apply_activation(normalized * weight + bias, ACTIVATION)
    grad = _load_tile(grad_ptr, grad_stride, rows, channels, mask) * slope
    if affine_ptr is not None:
        grad *= tl.load(affine_ptr)
    grad_weight = tl.load(total_ptr + channels, channels < channel_count)
    grad_bias = tl.load(total_ptr + channel_count + channels, channels < channel_count)
    centered = grad - grad_bias / row_count - normalized * (grad_weight / row_count)
    offsets = rows[:, None].to(tl.int64) * channel_count + channels
    tl.store(grad_x_ptr + offsets, centered * (weight * inverse_std), mask)


def _as_matrix(feature_map: Tensor) -> Tensor:
    """Return (rows, channels). A slice of a wider channels-last map is not copied."""
    matrix = feature_map.movedim(1, 3).flatten(0, 2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _plan_tiles(
    row_count: int, channel_count: int
) -> tuple[dict, tuple[int, int], tuple[int, int]]:
    """Return the tile's constants, the grid of all tiles, and the grid that sums over the rows."""
    channel_block = min(triton.next_power_of_2(channel_count), MAX_CHANNEL_BLOCK)
    row_block = TILE_SIZE // channel_block
    grid = (triton.cdiv(row_count, row_block), triton.cdiv(channel_count, channel_block))
    sum_grid = (min(grid[0], triton.cdiv(MAX_SUM_PROGRAMS, grid[1])), grid[1])
    return {"ROWS": row_block, "CHANNELS": channel_block}, grid, sum_grid


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    affine: Tensor | None,
    activation: int,
    eps: float,
    statistics: RunningStatistics,
) -> tuple[Tensor, Tensor]:
    matrix = _as_matrix(x).contiguous()
    tile, grid, sum_grid = _plan_tiles(*matrix.shape)
    partials = weight.new_empty(2, sum_grid[0], len(weight))
    moments = weight.new_empty(2, len(weight))
    y = torch.empty_like(x, memory_format=torch.channels_last)
    total_grid = (triton.cdiv(len(weight), TOTAL_CHANNEL_BLOCK.value),)
    with torch.cuda.device_of(x):
        sum_moments[sum_grid](matrix, partials, *matrix.shape, **tile)
        finish_moments[total_grid](
            matrix, partials, moments, *statistics, sum_grid[0], *matrix.shape
        )
        compute_output[grid](
            matrix, y, moments, weight, bias, affine, eps, *matrix.shape, activation, **tile
        )
    return y, moments


def backward(
    grad: Tensor,
    moments: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    affine: Tensor | None,
    activation: int,
    eps: float,
) -> list[Tensor]:
    matrix = _as_matrix(x).contiguous()
    grad = _as_matrix(grad)
    tile, grid, sum_grid = _plan_tiles(*matrix.shape)
    sum_count = 2 if affine is None else 4
    partials = weight.new_empty(sum_count, sum_grid[0], len(weight))
    totals = weight.new_empty(sum_count, len(weight))
    grad_x = torch.empty_like(x, memory_format=torch.channels_last)
    total_grid = (triton.cdiv(len(weight), TOTAL_CHANNEL_BLOCK.value), sum_count)
    inputs = (matrix, grad, grad.stride(0))
    settings = (moments, weight, bias, affine, eps, *matrix.shape, activation)
    with torch.cuda.device_of(x):
        sum_gradients[sum_grid](*inputs, partials, *settings, **tile)
        finish_gradients[total_grid](partials, totals, sum_grid[0], len(weight))
        compute_input_gradient[grid](*inputs, grad_x, totals, *settings, **tile)
    return [grad_x, totals[0], totals[1], totals[2:].sum(1)]
