"""Deformable DETR's attention: each query samples a few points around its anchor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..ops.attention import (
    FeatureLevels,
    attend_around_anchors,
    compute_locations_and_weights,
    pad_points_per_level,
)
from ..ops.linear import linear
from .basic import make_xavier_linear
from .tokens import Memory


class Samples(NamedTuple):
    """The points that queries sample, relative to the unpadded image."""

    anchors: Tensor  # (batch, queries, 2 or 4)
    locations: Tensor  # (batch, queries, heads, levels, points, 2)
    weights: Tensor  # (batch, queries, heads, levels, points)

    @classmethod
    def from_level_coordinates(
        cls, anchors: Tensor, locations: Tensor, weights: Tensor, memory: Memory
    ) -> "Samples":
        """Convert `anchors` and `locations` that are relative to each padded feature map."""
        anchor_ratios = memory.ratios[:, :1].repeat(1, 1, anchors.shape[-1] // 2)
        location_ratios = memory.ratios[:, None, None, :, None]
        return cls(anchors[:, :, 0] / anchor_ratios, locations / location_ratios, weights)


def project_query(module: Any, query: Tensor) -> Tensor:
    """Compute the sampling offsets and the attention logits in one matrix product.

    They remain two layers because they have different learning rates.
    """
    layers = module.sampling_offsets, module.attention_weights
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    return linear(query, weight, bias)


def apply_deformable_attention(
    module: Any,
    projection: Tensor,
    features: Tensor,
    padding_mask: Tensor | None,
    anchors: Tensor,
    levels: FeatureLevels,
) -> Tensor:
    """Attend with the layers of `module`, a `DeformableAttention` or mmcv's equivalent."""
    value = module.value_proj(features)
    if padding_mask is not None:
        value = value.masked_fill(padding_mask[..., None], 0)
    value = value.unflatten(-1, (module.num_heads, -1))
    output = attend_around_anchors(value, levels, anchors, projection, module.backend)
    return module.output_proj(output)


@MODELS.register_module()
class DeformableAttention(nn.Module):
    """Multi-scale deformable attention, with the authors' and mmcv's parameter names.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        dropout: Unused, as the paper has no dropout here. Every attention is built with it.
        levels: The number of feature levels.
        points: The number of sampling points per head: one number for all levels, or one per level.
        backend: The backend of `ops.deformable_attention`.
        projections: Project the values and the output. D-FINE does neither.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float = 0.0,
        levels: int = 4,
        points: int | Sequence[int] = 4,
        backend: str = "auto",
        projections: bool = True,
    ) -> None:
        super().__init__()
        self.points = [points] * levels if isinstance(points, int) else list(points)
        if len(self.points) != levels:
            raise ValueError(f"points={points} must have one entry for each of levels={levels}.")
        self.num_heads = heads
        self.num_levels = levels
        self.num_points = max(self.points)
        self.backend = backend
        self.sampling_offsets = nn.Linear(width, heads * sum(self.points) * 2)
        self.attention_weights = nn.Linear(width, heads * sum(self.points))
        self.value_proj = make_xavier_linear(width, width) if projections else nn.Identity()
        self.output_proj = make_xavier_linear(width, width) if projections else nn.Identity()

        # Initially, each head samples 1, 2, ... pixels from the anchor, in its own direction.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions /= directions.abs().amax(-1, keepdim=True)
        distances = torch.cat([torch.arange(1, point_count + 1) for point_count in self.points])
        with torch.no_grad():
            self.sampling_offsets.weight.zero_()
            self.sampling_offsets.bias.copy_((directions[:, None] * distances[:, None]).flatten())
            self.attention_weights.weight.zero_()
            self.attention_weights.bias.zero_()

    def _prepare_sampling(self, query: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the anchors and the query's projection, with `num_points` points on every level."""
        projection = project_query(self, query)
        if min(self.points) == self.num_points:
            return anchors, projection
        return pad_points_per_level(anchors, projection, self.points)

    def forward(self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        anchors, projection = self._prepare_sampling(content + position, anchors)
        return apply_deformable_attention(
            self, projection, memory.features, memory.padding, anchors, memory.levels
        )

    def explain(
        self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory
    ) -> Samples:
        sampling_anchors, projection = self._prepare_sampling(content + position, anchors)
        locations, weights = compute_locations_and_weights(
            sampling_anchors, projection, memory.levels, self.num_heads
        )
        return Samples.from_level_coordinates(anchors, locations, weights, memory)
