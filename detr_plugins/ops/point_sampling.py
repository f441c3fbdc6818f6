"""Bilinear sampling at points, which are (x, y) from 0 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_feature_maps(
    feature_maps: Tensor, points: Tensor, padding_mode: str = "zeros"
) -> Tensor:
    """Sample (n, channels, height, width) maps at (n, points, 2). Return (n, channels, points)."""
    grid = (2 * points - 1)[:, None]
    samples = F.grid_sample(
        feature_maps.to(points.dtype), grid, padding_mode=padding_mode, align_corners=False
    )
    return samples[:, :, 0]


def sample_bordered_masks(masks: Tensor, mask_indices: Tensor, points: Tensor) -> Tensor:
    """Sample the masks at (...) `mask_indices` at (..., points, 2). Return (..., points).

    `masks` is (n, height + 2, width + 2) uint8, with a border of zeros. No mask is copied or upcast,
    however often its index occurs.
    """
    row_count, column_count = masks.shape[1:]
    x = points[..., 0] * (column_count - 2) + 0.5
    y = points[..., 1] * (row_count - 2) + 0.5
    left = x.floor()
    top = y.floor()
    mask_offsets = mask_indices[..., None] * (row_count * column_count)
    top_left_indices = mask_offsets + top.long() * column_count + left.long()
    pixels = masks.flatten()
    top_left, top_right, bottom_left, bottom_right = (
        pixels[offset:][top_left_indices].to(x.dtype)
        for offset in (0, 1, column_count, column_count + 1)
    )
    fraction_x = x - left
    upper = torch.lerp(top_left, top_right, fraction_x)
    lower = torch.lerp(bottom_left, bottom_right, fraction_x)
    return torch.lerp(upper, lower, y - top)
