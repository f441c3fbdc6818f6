"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import choose_backend, reference
from .custom_ops import AnchoredAttentionFunction, DeformableAttentionFunction, split_projection
from .precision import upcast_to_fp32

PADDING_LOGIT = -6e4  # Has zero weight after a softmax, and is finite in fp16.


class FeatureLevels(NamedTuple):
    """The layout of several feature maps in one sequence of tokens."""

    shapes: Tensor  # (levels, 2) int64: height, width
    starts: Tensor  # (levels,) int64: the index of each level's first token
    sizes: Sequence[Sequence[int]] | None = None  # `shapes` on the host, if known

    @classmethod
    def from_sizes(cls, sizes: Sequence[Sequence[int]], device: torch.device) -> "FeatureLevels":
        # Filled on the device, because a CUDA graph cannot capture a copy from the host.
        lengths = [
            torch.scalar_tensor(length, dtype=torch.long, device=device)
            for size in sizes
            for length in size
        ]
        shapes = torch.stack(lengths).view(-1, 2)
        areas = shapes[:, 0] * shapes[:, 1]
        return cls(shapes, areas.cumsum(0) - areas, sizes)


def deformable_attention(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    backend: str = "auto",
) -> Tensor:
    """Return weighted sums of bilinear samples from several zero-padded feature maps.

    Args:
        value: (batch, tokens, heads, head_dim). The levels are concatenated, each row-major.
        spatial_shapes: (levels, 2) heights and widths.
        level_start_index: (levels,) the index of each level's first token.
        sampling_locations: (batch, queries, heads, levels, points, 2) x and y, from 0 to 1.
        attention_weights: (batch, queries, heads, levels, points). No softmax is applied.
        backend: 'auto', 'triton', 'mmcv', 'cpu' or 'reference'.

    Returns:
        (batch, queries, heads·head_dim), in the dtype of `value`.
    """
    _validate_shapes(
        value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    )
    levels = FeatureLevels(
        spatial_shapes.to(value.device, torch.long).contiguous(),
        level_start_index.to(value.device, torch.long).contiguous(),
    )
    return attend_at_locations(value, levels, sampling_locations, attention_weights, backend)


def attend_at_locations(
    value: Tensor, levels: FeatureLevels, locations: Tensor, weights: Tensor, backend: str
) -> Tensor:
    """Compute `deformable_attention` without validating the shapes."""
    is_fp64 = value.dtype == torch.float64
    backend = choose_backend(backend, value.device.type, is_fp64)
    sample_dtype = torch.float64 if is_fp64 else torch.float32
    locations = locations.to(sample_dtype)
    weights = weights.to(sample_dtype)
    if backend == "reference" or weights.numel() == 0:
        sizes = levels.sizes or levels.shapes.tolist()
        return reference.compute_attention(value, sizes, locations, weights)
    return DeformableAttentionFunction.apply(
        value, levels.shapes, levels.starts, locations, weights, backend
    )


def attend_around_anchors(
    value: Tensor, levels: FeatureLevels, anchors: Tensor, projection: Tensor, backend: str
) -> Tensor:
    """Compute deformable attention from the raw output of the queries' linear projection.

    Args:
        anchors: (batch, queries, levels, 2 or 4) reference points or boxes.
        projection: (batch, queries, 3·heads·levels·points): all offsets, then all logits.
    """
    backend = choose_backend(backend, value.device.type, value.dtype == torch.float64)
    if backend == "triton" and anchors.shape[-1] == 2 and not anchors.requires_grad:
        return AnchoredAttentionFunction.apply(
            value, levels.shapes, levels.starts, projection, anchors.float()
        )
    locations, weights = compute_locations_and_weights(anchors, projection, levels, value.shape[2])
    return attend_at_locations(value, levels, locations, weights, backend)


def _pad_levels(
    values: Tensor, point_counts: Sequence[int], values_per_point: int, pad_value: float
) -> Tensor:
    """Pad each level of each head in (..., heads·points·values_per_point) to the most points."""
    lengths = [values_per_point * point_count for point_count in point_counts]
    levels = values.unflatten(-1, (-1, sum(lengths))).split(lengths, -1)
    padded_levels = [
        F.pad(level, (0, max(lengths) - level.shape[-1]), value=pad_value) for level in levels
    ]
    return torch.cat(padded_levels, -1).flatten(-2)


def pad_points_per_level(
    anchors: Tensor, projection: Tensor, point_counts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the anchors and projection for `attend_around_anchors`, if `point_counts` differ.

    Each level is padded with points of zero weight, because the backends take one count for all.
    """
    sample_count = projection.shape[-1] // 3
    offsets, logits = projection.split([2 * sample_count, sample_count], -1)
    offsets = _pad_levels(offsets, point_counts, 2, 0.0)
    logits = _pad_levels(logits, point_counts, 1, PADDING_LOGIT)
    # An offset's unit is the box size over twice the level's unpadded number of points.
    box_sizes = [
        anchors[:, :, level, 2:] * (max(point_counts) / point_count)
        for level, point_count in enumerate(point_counts)
    ]
    anchors = torch.cat([anchors[..., :2], torch.stack(box_sizes, 2)], -1)
    return anchors, torch.cat([offsets, logits], -1)


def compute_locations_and_weights(
    anchors: Tensor, projection: Tensor, levels: FeatureLevels, num_heads: int
) -> tuple[Tensor, Tensor]:
    """Return the sampling locations and attention weights that `attend_around_anchors` uses."""
    offsets, logits = split_projection(upcast_to_fp32(projection), num_heads, len(levels.shapes))
    num_points = offsets.shape[-2]
    anchors = upcast_to_fp32(anchors)[:, :, None, :, None]
    if anchors.shape[-1] == 2:
        offset_scale = 1 / levels.shapes.flip(1)[:, None].to(offsets.dtype)
    else:
        offset_scale = anchors[..., 2:] / (2 * num_points)
    # Materialized over the points, because a last dimension of 2 would not vectorize on a CPU.
    centers, offset_scale = (
        tensor.expand(*tensor.shape[:-2], num_points, 2).contiguous()
        for tensor in (anchors[..., :2], offset_scale)
    )
    locations = torch.addcmul(centers, offsets, offset_scale)
    weights = logits.flatten(-2).softmax(-1).view(logits.shape)
    return locations, weights


def _validate_shapes(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> None:
    is_consistent = (
        value.ndim == 4
        and weights.ndim == 5
        and locations.shape == (*weights.shape, 2)
        and (weights.shape[0], weights.shape[2]) == (value.shape[0], value.shape[2])
        and shapes.shape == (weights.shape[3], 2)
        and starts.shape == (weights.shape[3],)
    )
    if not is_consistent:
        actual = [tuple(tensor.shape) for tensor in (value, shapes, starts, locations, weights)]
        raise ValueError(
            "Expected value (N, S, M, D), spatial_shapes (L, 2), level_start_index (L,), "
            "sampling_locations (N, Q, M, L, P, 2) and attention_weights (N, Q, M, L, P), "
            f"but the shapes are {actual}."
        )
    if shapes.device.type == "cpu":  # On a GPU, reading them would synchronize with the host.
        areas = shapes.prod(1)
        ends = areas.cumsum(0)
        if ends[-1] != value.shape[1] or (starts.cpu() != ends - areas).any():
            raise ValueError(
                f"spatial_shapes={shapes.tolist()} and level_start_index={starts.tolist()} "
                f"do not match the {value.shape[1]} tokens of value."
            )
