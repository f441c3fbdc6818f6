"""BatchNorm in training mode with its activation, in Numba: two passes in each direction.

A channels-last feature map is a matrix with one position in each row, or with several if that makes
the row's length a multiple of `LANES`.
"""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from ...jit import jit
from ..norms import RunningStatistics
from .cpu_simd import LANES, broadcast, exp2, load, select_if_less, store
from .cpu_threads import as_array, run_in_threads

kernel = jit(nogil=True)
MIN_CHUNK_SIZE = 2**18  # The fewest elements that repay a thread.
ROWS_PER_SUM = 512  # The rows that share a partial sum in fp32.
# The rows of the table of per-channel coefficients. The last two give the gradient through the
# batch statistics, as a linear function of the centered input.
MEAN, GAIN, BIAS, SCALE, SHIFT, GRAD_INTERCEPT, GRAD_SLOPE = range(7)
IDENTITY, RELU, SILU = range(3)  # Indices in `norms.ACTIVATIONS`.


@numba.njit(inline="always")
def _accumulate_vector(sums, index, vector):
    store(sums, index, load(sums, index) + vector)


@numba.njit(inline="always")
def _load_normalized(table, x, row, column):
    """Return the centered input, and the norm's output."""
    centered = load(x, (row, column)) - load(table, (MEAN, column))
    return centered, centered * load(table, (GAIN, column)) + load(table, (BIAS, column))


@numba.njit(inline="always")
def _apply_activation(activation, z):
    """Return the output and its derivative. Numba would count references to an array passed here."""
    zero = broadcast(np.float32(0))
    one = broadcast(np.float32(1))
    output = z
    slope = one
    if activation == RELU:
        output = select_if_less(z, zero, zero, z)
        slope = select_if_less(zero, z, one, zero)
    elif activation == SILU:
        sigmoid = one / (one + exp2(z * broadcast(np.float32(-1 / math.log(2)))))
        output = z * sigmoid
        slope = sigmoid + output - output * sigmoid
    return output, slope


@kernel
def _sum_moments(origin, x, sums):
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            centered = load(x, (row, column)) - load(origin, (MEAN, column))
            _accumulate_vector(sums, (row // ROWS_PER_SUM, 0, column), centered)
            _accumulate_vector(sums, (row // ROWS_PER_SUM, 1, column), centered * centered)


@kernel
def _compute_output(activation, table, x, y):
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            _, z = _load_normalized(table, x, row, column)
            output, _ = _apply_activation(activation, z)
            scale = load(table, (SCALE, column))
            shift = load(table, (SHIFT, column))
            store(y, (row, column), output * scale + shift)


@kernel
def _sum_gradients(activation, table, x, grad, sums):
    for row in range(len(x)):
        block = row // ROWS_PER_SUM
        for column in range(0, x.shape[1], LANES):
            centered, z = _load_normalized(table, x, row, column)
            output, slope = _apply_activation(activation, z)
            grad_output = load(grad, (row, column))
            _accumulate_vector(sums, (block, 0, column), grad_output * slope)
            _accumulate_vector(sums, (block, 1, column), grad_output * slope * centered)
            _accumulate_vector(sums, (block, 2, column), grad_output * output)
            _accumulate_vector(sums, (block, 3, column), grad_output)


@kernel
def _compute_input_gradient(activation, table, x, grad, grad_x):
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            centered, z = _load_normalized(table, x, row, column)
            _, slope = _apply_activation(activation, z)
            gain = load(table, (GAIN, column)) * load(table, (SCALE, column))
            intercept = load(table, (GRAD_INTERCEPT, column))
            statistics_term = intercept + load(table, (GRAD_SLOPE, column)) * centered
            store(grad_x, (row, column), load(grad, (row, column)) * slope * gain - statistics_term)


def count_positions_per_row(channel_count: int) -> int:
    return LANES // math.gcd(channel_count, LANES)


def _split_into_chunks(feature_map: Tensor) -> list[np.ndarray]:
    """Return each thread's rows.

    They are views if `feature_map` is channels-last, or a slice of whole vectors of such a map.
    """
    channel_count = feature_map.shape[1]
    row_length = channel_count * count_positions_per_row(channel_count)
    rows = feature_map.movedim(1, 3).reshape(-1, row_length)
    array = as_array(rows if rows.stride(1) == 1 else rows.contiguous())
    chunk_count = min(torch.get_num_threads(), max(array.size // MIN_CHUNK_SIZE, 1))
    chunk_rows = -(-len(array) // chunk_count)
    return [array[start : start + chunk_rows] for start in range(0, len(array), chunk_rows)]


def _make_table(*rows) -> np.ndarray:
    """Stack per-channel coefficients, repeated for each position in a row."""
    channel_count = len(rows[0])
    table = np.empty((len(rows), count_positions_per_row(channel_count), channel_count), np.float32)
    for index, row in enumerate(rows):
        table[index] = row
    return table.reshape(len(rows), -1)


def _launch_per_chunk(function, constants: tuple, *chunk_lists) -> None:
    calls = [(*constants, *chunks) for chunks in zip(*chunk_lists, strict=True)]
    run_in_threads(function, calls)


def _launch_reduction(function, constants: tuple, channel_count: int, *chunk_lists) -> np.ndarray:
    """Return (4, channels) sums, in fp64."""
    chunk_count = len(chunk_lists[0])
    row_count, row_length = chunk_lists[0][0].shape
    sums = np.zeros((chunk_count, -(-row_count // ROWS_PER_SUM), 4, row_length), np.float32)
    _launch_per_chunk(function, constants, *chunk_lists, sums)
    return sums.reshape(-1, 4, row_length // channel_count, channel_count).sum((0, 2), np.float64)


def _get_scale_and_shift(affine: Tensor | None) -> np.ndarray:
    return np.array([1, 0], np.float32) if affine is None else as_array(affine)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    affine: Tensor | None,
    activation: int,
    eps: float,
    statistics: RunningStatistics,
) -> tuple[Tensor, Tensor]:
    channel_count = x.shape[1]
    x_chunks = _split_into_chunks(x)
    # Sums around one of the values lose little to cancellation.
    origin = as_array(x[0, :, x.shape[2] // 2, x.shape[3] // 2].float())
    sums = _launch_reduction(_sum_moments, (_make_table(origin),), channel_count, x_chunks)
    means = sums * channel_count / x.numel()
    mean = origin + means[0]
    variance = np.maximum(means[1] - means[0] ** 2, 0)
    gain = as_array(weight) / np.sqrt(variance + eps)
    table = _make_table(mean, gain, as_array(bias), *_get_scale_and_shift(affine))
    y = torch.empty_like(x, memory_format=torch.channels_last)
    _launch_per_chunk(_compute_output, (activation, table), x_chunks, _split_into_chunks(y))
    moments = torch.from_numpy(np.stack([mean, variance], dtype=np.float32))
    row_count = x.numel() // channel_count
    statistics.mean.lerp_(moments[0], statistics.momentum)
    statistics.variance.lerp_(moments[1] * (row_count / (row_count - 1)), statistics.momentum)
    statistics.batch_count.add_(1)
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
    channel_count = x.shape[1]
    mean, variance = as_array(moments)
    scale, shift = _get_scale_and_shift(affine)
    inverse_std = (variance + eps) ** -0.5
    gain = as_array(weight) * inverse_std
    coefficients = (mean, gain, as_array(bias), scale, shift)
    input_chunks = (_split_into_chunks(x), _split_into_chunks(grad))
    table = _make_table(*coefficients)
    sums = _launch_reduction(_sum_gradients, (activation, table), channel_count, *input_chunks)
    grad_bias = scale * sums[0]
    grad_weight = scale * sums[1] * inverse_std
    grad_affine = sums[2:].sum(1)

    gain_per_position = gain * channel_count / x.numel()
    table = _make_table(
        *coefficients, gain_per_position * grad_bias, gain_per_position * grad_weight * inverse_std
    )
    grad_x = torch.empty_like(x, memory_format=torch.channels_last)
    _launch_per_chunk(
        _compute_input_gradient, (activation, table), *input_chunks, _split_into_chunks(grad_x)
    )
    parameter_grads = (grad_weight, grad_bias, grad_affine)
    return [grad_x, *(torch.from_numpy(array.astype(np.float32)) for array in parameter_grads)]
