"""Deformable attention in Triton: the forward pass, the samples' gradient and the value's gradient.

A program computes one head for a tile of queries. If `C.queries_are_pixels`, as in an encoder, the
tile is a rectangle of neighboring pixels, whose samples fall close together.

If `C.is_anchored`, `locations` holds offsets in pixels from `anchors`, and `weights` holds logits. Both
are then slices of one projection, and the softmax and the absolute locations are never stored.
"""

import triton
import triton.language as tl

DYNAMIC_SIZES = ["token_count", "query_count"]


@triton.jit
def _load_level_shape(shapes, level):
    return tl.load(shapes + 2 * level).to(tl.int32), tl.load(shapes + 2 * level + 1).to(tl.int32)


@triton.jit
def _count_tiles(shapes, query_count, C: tl.constexpr):
    if C.queries_are_pixels:
        count = 0
        for level in tl.static_range(C.num_levels):
            height, width = _load_level_shape(shapes, level)
            count += tl.cdiv(height, C.tile_height) * tl.cdiv(width, C.tile_width)
    else:
        count = tl.cdiv(query_count, C.tile_height * C.tile_width)
    return count


@triton.jit
def _get_tile_queries(shapes, tile, query_count, C: tl.constexpr):
    """Return the tile's query indices and their mask: (tile,) each."""
    lane = tl.arange(0, C.tile_height * C.tile_width)
    query = tile * (C.tile_height * C.tile_width) + lane
    if C.queries_are_pixels:
        first_query = 0
        for level in tl.static_range(C.num_levels):
            height, width = _load_level_shape(shapes, level)
            tiles_per_row = tl.cdiv(width, C.tile_width)
            if tile >= 0:
                y = tile // tiles_per_row * C.tile_height + lane // C.tile_width
                x = tile % tiles_per_row * C.tile_width + lane % C.tile_width
                is_inside = (y < height) & (x < width)
                query = tl.where(is_inside, first_query + y * width + x, query_count)
            tile -= tiles_per_row * tl.cdiv(height, C.tile_height)
            first_query += height * width
    return query, query < query_count


@triton.jit
def _compute_logsumexp(weights, row, query_mask, head, C: tl.constexpr):
    """Return the log of the softmax denominator over each query's samples: (tile,)."""
    logsumexp = tl.zeros(row.shape, tl.float32)
    if C.is_anchored:
        sample = tl.arange(0, C.block_samples)[None, :]
        offsets = row[:, None] * C.weight_stride + head * C.num_levels * C.num_points + sample
        sample_mask = sample < C.num_levels * C.num_points
        logits = tl.load(weights + offsets, query_mask[:, None] & sample_mask, 0.0).to(tl.float32)
        logits = tl.where(sample_mask, logits, -float("inf"))
        max_logit = tl.max(logits, 1)
        logsumexp = max_logit + tl.log(tl.sum(tl.exp(logits - max_logit[:, None]), 1))
    return logsumexp


@triton.jit
def _get_sample_offsets(row, query_mask, head, level, C: tl.constexpr):
    """Return the offsets of one level's x coordinates and weights, and their mask: (tile, points)."""
    point = tl.arange(0, C.block_points)[None, :]
    sample = (head * C.num_levels + level) * C.num_points + point
    mask = query_mask[:, None] & (point < C.num_points)
    location_offsets = row[:, None] * C.location_stride + 2 * sample
    weight_offsets = row[:, None] * C.weight_stride + sample
    return location_offsets, weight_offsets, mask


@triton.jit
def _load_samples(
    locations, weights, anchors, logsumexp, row, query_mask, head, level, height, width,
    C: tl.constexpr,
):  # fmt: skip
    """Return one level's x and y in pixels, and its attention weights: (tile, points) each."""
    location_offsets, weight_offsets, mask = _get_sample_offsets(row, query_mask, head, level, C)
    x = tl.load(locations + location_offsets, mask, 0.0).to(tl.float32)
    y = tl.load(locations + location_offsets + 1, mask, 0.0).to(tl.float32)
    weight = tl.load(weights + weight_offsets, mask, 0.0).to(tl.float32)
    if C.is_anchored:
        anchor = anchors + (row * C.num_levels + level) * 2
        x += tl.load(anchor, query_mask, 0.0)[:, None] * width
        y += tl.load(anchor + 1, query_mask, 0.0)[:, None] * height
        weight = tl.where(mask, tl.exp(weight - logsumexp[:, None]), 0.0)
    else:
        x *= width
        y *= height
    # The clamp keeps distant and masked samples outside the map, and within the range of int32.
    x = tl.where(mask, tl.minimum(tl.maximum(x - 0.5, -2.0), width + 1.0), -2.0)
    y = tl.minimum(tl.maximum(y - 0.5, -2.0), height + 1.0)
    return x, y, weight


@triton.jit
def _locate_corner(x, y, height, width, CORNER: tl.constexpr):
    """Return one of each sample's four pixels: its x and y, its bilinear weights, and its mask."""
    left = tl.floor(x)
    top = tl.floor(y)
    pixel_x = left.to(tl.int32) + CORNER % 2
    pixel_y = top.to(tl.int32) + CORNER // 2
    weight_x = x - left if CORNER % 2 else 1 - (x - left)
    weight_y = y - top if CORNER // 2 else 1 - (y - top)
    is_inside = (pixel_x >= 0) & (pixel_x < width) & (pixel_y >= 0) & (pixel_y < height)
    return pixel_x, pixel_y, weight_x, weight_y, is_inside


@triton.jit
def _get_channel_pointers(head_ptr, token, token_mask, C: tl.constexpr):
    """Return pointers to one head's channels at each token, and their mask: one more dimension."""
    channel = tl.arange(0, C.block_channels)
    pointers = head_ptr + tl.expand_dims(token, -1) * (C.num_heads * C.head_dim) + channel
    return pointers, tl.expand_dims(token_mask, -1) & (channel < C.head_dim)


@triton.jit
def _get_level_pointer(value, starts, token_count, head, level, C: tl.constexpr):
    first_token = tl.program_id(2).to(tl.int64) * token_count + tl.load(starts + level)
    return value + (first_token * C.num_heads + head) * C.head_dim


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def forward_kernel(
    value, shapes, starts, locations, weights, anchors, output,
    token_count, query_count, C: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    for tile in range(tl.program_id(1), _count_tiles(shapes, query_count, C), tl.num_programs(1)):
        query, query_mask = _get_tile_queries(shapes, tile, query_count, C)
        row = tl.program_id(2).to(tl.int64) * query_count + query
        logsumexp = _compute_logsumexp(weights, row, query_mask, head, C)
        total = tl.zeros(
            (C.tile_height * C.tile_width, C.block_points, C.block_channels), tl.float32
        )
        for level in range(C.num_levels):
            height, width = _load_level_shape(shapes, level)
            level_ptr = _get_level_pointer(value, starts, token_count, head, level, C)
            x, y, weight = _load_samples(
                locations, weights, anchors, logsumexp, row, query_mask, head, level, height, width, C
            )  # fmt: skip
            for corner in tl.static_range(4):
                pixel_x, pixel_y, weight_x, weight_y, is_inside = _locate_corner(
                    x, y, height, width, corner
                )
                pixel = pixel_y * width + pixel_x
                pointers, mask = _get_channel_pointers(level_ptr, pixel, is_inside, C)
                corner_weight = weight_x * weight_y * weight
                total += corner_weight[:, :, None] * tl.load(pointers, mask, 0.0).to(tl.float32)
        pointers, mask = _get_channel_pointers(output + head * C.head_dim, row, query_mask, C)
        tl.store(pointers, tl.sum(total, 1), mask)


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def sample_grad_kernel(
    value, shapes, starts, locations, weights, anchors, output, grad, grad_locations, grad_weights,
    token_count, query_count, C: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    for tile in range(tl.program_id(1), _count_tiles(shapes, query_count, C), tl.num_programs(1)):
        query, query_mask = _get_tile_queries(shapes, tile, query_count, C)
        row = tl.program_id(2).to(tl.int64) * query_count + query
        logsumexp = _compute_logsumexp(weights, row, query_mask, head, C)
        row_ptrs, row_mask = _get_channel_pointers(grad + head * C.head_dim, row, query_mask, C)
        grad_output = tl.load(row_ptrs, row_mask, 0.0).to(tl.float32)
        if C.is_anchored:  # The softmax's backward pass needs sum(weight * its gradient).
            row_ptrs, row_mask = _get_channel_pointers(
                output + head * C.head_dim, row, query_mask, C
            )
            mean_grad = tl.sum(grad_output * tl.load(row_ptrs, row_mask, 0.0).to(tl.float32), 1)
        for level in range(C.num_levels):
            height, width = _load_level_shape(shapes, level)
            level_ptr = _get_level_pointer(value, starts, token_count, head, level, C)
            x, y, weight = _load_samples(
                locations, weights, anchors, logsumexp, row, query_mask, head, level, height, width, C
            )  # fmt: skip
            grad_weight = tl.zeros_like(x)
            grad_x = tl.zeros_like(x)
            grad_y = tl.zeros_like(x)
            for corner in tl.static_range(4):
                pixel_x, pixel_y, weight_x, weight_y, is_inside = _locate_corner(
                    x, y, height, width, corner
                )
                pixel = pixel_y * width + pixel_x
                pointers, mask = _get_channel_pointers(level_ptr, pixel, is_inside, C)
                features = tl.load(pointers, mask, 0.0).to(tl.float32)
                dot_product = tl.sum(grad_output[:, None, :] * features, 2)
                grad_weight += dot_product * weight_x * weight_y
                grad_x += (dot_product if corner % 2 else -dot_product) * weight_y
                grad_y += (dot_product if corner // 2 else -dot_product) * weight_x
            if C.is_anchored:
                grad_weight = weight * (grad_weight - mean_grad[:, None])
            else:
                grad_x *= width
                grad_y *= height
            location_offsets, weight_offsets, sample_mask = _get_sample_offsets(
                row, query_mask, head, level, C
            )
            tl.store(grad_weights + weight_offsets, grad_weight, sample_mask)
            tl.store(grad_locations + location_offsets, grad_x * weight, sample_mask)
            tl.store(grad_locations + location_offsets + 1, grad_y * weight, sample_mask)


@triton.jit
def _choose_window_start(position, mask, size, WINDOW_SIZE: tl.constexpr):
    """Return the first pixel, along one axis, of the window centered on the tile's samples."""
    center = tl.sum(tl.where(mask, position, 0.0)) / tl.maximum(tl.sum(mask.to(tl.float32)), 1.0)
    return tl.maximum(tl.minimum(center.to(tl.int32) + 1 - WINDOW_SIZE // 2, size - WINDOW_SIZE), 0)


@triton.jit
def _select_point(samples, point, C: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, C.block_points)[None, :] == point, samples, 0.0), 1)


@triton.jit
def _scatter_window(
    level_ptr, grad_output, x, y, weight, left, top, height, width, C: tl.constexpr
):
    """Sum a tile's gradient over a window with one matrix product, then add each pixel once."""
    TILE_SIZE: tl.constexpr = C.tile_height * C.tile_width
    window_x = (left + tl.arange(0, C.window_size)).to(tl.float32)[None, :, None]
    window_y = (top + tl.arange(0, C.window_size)).to(tl.float32)[:, None, None]
    pixel_weights = tl.zeros((C.window_size, C.window_size, TILE_SIZE), tl.float32)
    for point in tl.static_range(C.num_points):
        weight_x = tl.maximum(1 - tl.abs(window_x - _select_point(x, point, C)[None, None, :]), 0.0)
        weight_y = tl.maximum(1 - tl.abs(window_y - _select_point(y, point, C)[None, None, :]), 0.0)
        pixel_weights += weight_x * (weight_y * _select_point(weight, point, C)[None, None, :])
    pixel_weights = tl.reshape(
        pixel_weights.to(grad_output.dtype), (C.window_size * C.window_size, TILE_SIZE)
    )
    total = tl.dot(pixel_weights, grad_output, input_precision="tf32x3")
    window_index = tl.arange(0, C.window_size * C.window_size)
    pixel_x = left + window_index % C.window_size
    pixel_y = top + window_index // C.window_size
    has_gradient = (pixel_x < width) & (pixel_y < height) & (tl.sum(tl.abs(total), 1) != 0)
    pointers, mask = _get_channel_pointers(level_ptr, pixel_y * width + pixel_x, has_gradient, C)
    tl.atomic_add(pointers, total, mask, sem="relaxed")


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def value_grad_kernel(
    grad_value, shapes, starts, locations, weights, anchors, grad,
    token_count, query_count, C: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) // C.num_levels
    level = tl.program_id(0) % C.num_levels
    height, width = _load_level_shape(shapes, level)
    level_ptr = _get_level_pointer(grad_value, starts, token_count, head, level, C)
    for tile in range(tl.program_id(1), _count_tiles(shapes, query_count, C), tl.num_programs(1)):
        query, query_mask = _get_tile_queries(shapes, tile, query_count, C)
        row = tl.program_id(2).to(tl.int64) * query_count + query
        logsumexp = _compute_logsumexp(weights, row, query_mask, head, C)
        x, y, weight = _load_samples(
            locations, weights, anchors, logsumexp, row, query_mask, head, level, height, width, C
        )
        row_ptrs, row_mask = _get_channel_pointers(grad + head * C.head_dim, row, query_mask, C)
        grad_output = tl.load(row_ptrs, row_mask, 0.0)
        is_pending = (x > -1) & (x < width) & (y > -1) & (y < height)
        if C.window_size > 0:
            left = _choose_window_start(x, is_pending, width, C.window_size)
            top = _choose_window_start(y, is_pending, height, C.window_size)
            # The window takes a sample if it contains all its corners that are inside the map.
            is_in_window = (tl.maximum(x, 0.0) >= left) & (
                tl.minimum(x, width - 1.0) <= left + C.window_size - 1
            )
            is_in_window &= (tl.maximum(y, 0.0) >= top) & (
                tl.minimum(y, height - 1.0) <= top + C.window_size - 1
            )
            if tl.max((is_pending & is_in_window).to(tl.int32)) > 0:
                window_weight = tl.where(is_in_window, weight, 0.0)
                _scatter_window(
                    level_ptr, grad_output, x, y, window_weight, left, top, height, width, C
                )
            is_pending &= ~is_in_window
        if tl.max(is_pending.to(tl.int32)) > 0:
            x = tl.where(is_pending, x, -2.0)
            for point in range(C.num_points):
                point_x = _select_point(x, point, C)
                point_y = _select_point(y, point, C)
                grad_sample = grad_output.to(tl.float32) * _select_point(weight, point, C)[:, None]
                for corner in tl.static_range(4):
                    pixel_x, pixel_y, weight_x, weight_y, is_inside = _locate_corner(
                        point_x, point_y, height, width, corner
                    )
                    pixel = pixel_y * width + pixel_x
                    pointers, mask = _get_channel_pointers(level_ptr, pixel, is_inside, C)
                    grad_pixel = grad_sample * (weight_x * weight_y)[:, None]
                    tl.atomic_add(pointers, grad_pixel, mask, sem="relaxed")
