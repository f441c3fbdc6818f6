"""Deformable attention in Numba, for one image and head. head_dim is a multiple of `LANES`.

The head's feature maps are copied with a border of zeros, so a sample's corners need no bounds checks.
Token i goes to row `token_rows[i]` of that copy, and level l begins at row `level_starts[l]`.
The corners are numbered 00, 01, 10 and 11, by row and column.
"""

import numba
import numpy as np

from ...jit import jit
from .cpu_simd import LANES, broadcast, load, prefetch, reduce_sum, store

kernel = jit(nogil=True, fastmath={"contract"})
PREFETCH_DISTANCE = 8  # In rows. A head's rows are too far apart for the hardware prefetcher.


@numba.njit(inline="always")
def _copy_values(pixels, token_rows, value, head, channel):
    for token, row in enumerate(token_rows):
        prefetch(value, (token + 2 * PREFETCH_DISTANCE, head, channel))
        store(pixels, (row, 0), load(value, (token, head, channel)))


@numba.njit(inline="always")
def _prefetch_samples(locations, weights, index):
    prefetch(locations, (*index, 0, 0, 0))
    prefetch(weights, (*index, 0, 0))


@numba.njit(inline="always")
def _locate_sample(locations, sample, height, width, dtype):
    """Return the top-left pixel in the bordered map (-1 if outside it), and the x and y fractions."""
    x = locations[(*sample, 0)] * dtype(width) + dtype(0.5)
    y = locations[(*sample, 1)] * dtype(height) + dtype(0.5)
    if not (0 <= x < dtype(width + 1) and 0 <= y < dtype(height + 1)):
        return -1, x, y
    return int(y) * (width + 2) + int(x), x - np.floor(x), y - np.floor(y)


@numba.njit(inline="always")
def _get_corner_indices(pixel, width):
    return (pixel, 0), (pixel + 1, 0), (pixel + width + 2, 0), (pixel + width + 3, 0)


@numba.njit(inline="always")
def _compute_corner_weights(weight, fraction_x, fraction_y):
    lower = weight * fraction_y
    upper = weight - lower
    return (
        broadcast(upper - upper * fraction_x),
        broadcast(upper * fraction_x),
        broadcast(lower - lower * fraction_x),
        broadcast(lower * fraction_x),
    )


@kernel
def forward_kernel(head, shapes, token_rows, level_starts, value, locations, weights, output):
    dtype = locations.dtype.type
    pixels = np.zeros((level_starts[-1], LANES), dtype)
    for channel in range(0, value.shape[2], LANES):
        _copy_values(pixels, token_rows, value, head, channel)
        for query in range(len(locations)):
            prefetch_index = (query + PREFETCH_DISTANCE, head)
            _prefetch_samples(locations, weights, prefetch_index)
            prefetch(output, (*prefetch_index, channel))
            total = broadcast(dtype(0))
            for level in range(len(shapes)):
                height, width = shapes[level, 0], shapes[level, 1]
                for point in range(locations.shape[3]):
                    sample = (query, head, level, point)
                    pixel, fraction_x, fraction_y = _locate_sample(
                        locations, sample, height, width, dtype
                    )
                    if pixel >= 0:
                        i00, i01, i10, i11 = _get_corner_indices(level_starts[level] + pixel, width)
                        w00, w01, w10, w11 = _compute_corner_weights(
                            weights[sample], fraction_x, fraction_y
                        )
                        upper = w00 * load(pixels, i00) + w01 * load(pixels, i01)
                        total = total + (upper + w10 * load(pixels, i10) + w11 * load(pixels, i11))
            store(output, (query, head, channel), total)


@kernel
def backward_kernel(
    head, shapes, token_rows, level_starts, value, locations, weights, grad,
    grad_value, grad_locations, grad_weights,
):  # fmt: skip
    """Overwrite `grad_value`, and add to `grad_locations` and `grad_weights`."""
    dtype = locations.dtype.type
    pixels = np.zeros((level_starts[-1], LANES), dtype)
    for channel in range(0, value.shape[2], LANES):
        grad_pixels = np.zeros_like(pixels)
        _copy_values(pixels, token_rows, value, head, channel)
        for query in range(len(locations)):
            prefetch_index = (query + PREFETCH_DISTANCE, head)
            _prefetch_samples(locations, weights, prefetch_index)
            _prefetch_samples(grad_locations, grad_weights, prefetch_index)
            prefetch(grad, (*prefetch_index, channel))
            grad_output = load(grad, (query, head, channel))
            for level in range(len(shapes)):
                height, width = shapes[level, 0], shapes[level, 1]
                for point in range(locations.shape[3]):
                    sample = (query, head, level, point)
                    pixel, fraction_x, fraction_y = _locate_sample(
                        locations, sample, height, width, dtype
                    )
                    if pixel < 0:
                        continue
                    i00, i01, i10, i11 = _get_corner_indices(level_starts[level] + pixel, width)
                    weight = weights[sample]
                    w00, w01, w10, w11 = _compute_corner_weights(weight, fraction_x, fraction_y)
                    # Each corner's dot product with the output's gradient.
                    dot00 = reduce_sum(grad_output * load(pixels, i00))
                    dot01 = reduce_sum(grad_output * load(pixels, i01))
                    dot10 = reduce_sum(grad_output * load(pixels, i10))
                    dot11 = reduce_sum(grad_output * load(pixels, i11))
                    store(grad_pixels, i00, load(grad_pixels, i00) + w00 * grad_output)
                    store(grad_pixels, i01, load(grad_pixels, i01) + w01 * grad_output)
                    store(grad_pixels, i10, load(grad_pixels, i10) + w10 * grad_output)
                    store(grad_pixels, i11, load(grad_pixels, i11) + w11 * grad_output)
                    upper = dot00 + fraction_x * (dot01 - dot00)
                    lower = dot10 + fraction_x * (dot11 - dot10)
                    slope_x = dot01 - dot00 + fraction_y * (dot11 - dot10 - dot01 + dot00)
                    grad_weights[sample] += upper + fraction_y * (lower - upper)
                    grad_locations[(*sample, 0)] += slope_x * weight * dtype(width)
                    grad_locations[(*sample, 1)] += (lower - upper) * weight * dtype(height)
        for token, row in enumerate(token_rows):
            prefetch(grad_value, (token + 2 * PREFETCH_DISTANCE, head, channel))
            store(grad_value, (token, head, channel), load(grad_pixels, (row, 0)))
