"""DePatch: a patch embedding that predicts the position and size of each patch."""

import math

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..ops.attention import FeatureLevels, attend_at_locations
from ..ops.linear import linear
from .basic import Float32Linear, InputDtypeLayerNorm
from .tokens import arange_like


class PatchEmbedding(nn.Module):
    """Patch embedding on a fixed grid. Rows and columns that do not fill a patch are dropped."""

    def __init__(self, in_channels: int, embed_dims: int, patch_size: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(in_channels, embed_dims, patch_size, patch_size)
        self.norm = InputDtypeLayerNorm(embed_dims)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """Return (batch, rows · columns, embed_dims) tokens, and the grid's (rows, columns)."""
        # A matrix product, because a convolution's compiled backward pass supports only one size.
        patch_size, _ = self.projection.kernel_size
        batch_size, _, height, width = feature_map.shape
        rows, columns = height // patch_size, width // patch_size
        pixels = feature_map.movedim(1, 3)[:, : rows * patch_size, : columns * patch_size]
        patches = pixels.unflatten(1, (rows, patch_size)).unflatten(3, (columns, patch_size))
        patches = patches.transpose(2, 3).reshape(batch_size, rows * columns, -1)
        weight = self.projection.weight.movedim(1, 3).flatten(1)
        return self.norm(linear(patches, weight, self.projection.bias)), (rows, columns)


@MODELS.register_module()
class DePatch(nn.Module):
    """Deformable patch embedding: each patch is sampled bilinearly from a predicted box.

    It has the inputs and outputs of MMDetection's `PatchEmbed`.

    Args:
        in_channels: The number of channels of the input feature map.
        embed_dims: The embedding dimension of the output tokens.
        patch_size: The height and width of a patch, in input pixels. It is also the stride.
        points: Each box is sampled on a grid of `points`×`points`.
        backend: The backend of `ops.deformable_attention`, which does the sampling.
    """

    def __init__(
        self,
        in_channels: int,
        embed_dims: int,
        patch_size: int = 2,
        points: int = 3,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.points = points
        self.backend = backend
        self.locator = PatchEmbedding(in_channels, embed_dims, patch_size)
        self.geometry = Float32Linear(embed_dims, 4, bias=False)
        # Boxes start half a patch wide: for 2×2 patches, from pixel center to pixel center.
        self.size_bias = nn.Parameter(torch.full((2,), math.atanh(1 / 4)))
        self.projection = nn.Linear(points * points * in_channels, embed_dims)
        self.norm = InputDtypeLayerNorm(embed_dims)
        nn.init.zeros_(self.geometry.weight)
        nn.init.trunc_normal_(self.projection.weight, std=0.02)
        nn.init.zeros_(self.projection.bias)

    def compute_boxes(self, feature_map: Tensor) -> Tensor:
        """Return (batch, rows, columns, 4) xyxy boxes, normalized to [0, 1]."""
        tokens, (rows, columns) = self.locator(feature_map)
        geometry = self.geometry(F.gelu(tokens)).unflatten(1, (rows, columns))
        offset_logits, size_logits = geometry.chunk(2, -1)
        offsets = offset_logits.tanh() + 0.5
        half_sizes = (size_logits + self.size_bias).tanh().relu()
        x = arange_like(columns, offsets) + offsets[..., 0]
        y = arange_like(rows, offsets)[:, None] + offsets[..., 1]
        left = (x - half_sizes[..., 0]) / columns
        right = (x + half_sizes[..., 0]) / columns
        top = (y - half_sizes[..., 1]) / rows
        bottom = (y + half_sizes[..., 1]) / rows
        return torch.stack([left, top, right, bottom], -1).clamp(0, 1)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, tuple[int, int]]:
        boxes = self.compute_boxes(feature_map)
        batch_size, rows, columns, _ = boxes.shape
        steps = arange_like(self.points, boxes)
        steps = steps / (self.points - 1) if self.points > 1 else steps + 0.5
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).flatten(0, 1)  # x-major
        top_left, bottom_right = boxes[..., None, :2], boxes[..., None, 2:]
        locations = top_left + grid * (bottom_right - top_left)
        locations = locations.reshape(batch_size, -1, 1, 1, 1, 2)
        value = feature_map.flatten(2).transpose(1, 2)[:, :, None]
        levels = FeatureLevels.from_sizes([feature_map.shape[2:]], feature_map.device)
        weights = torch.ones_like(locations[..., 0])
        samples = attend_at_locations(value, levels, locations, weights, self.backend)
        patches = samples.reshape(batch_size, rows * columns, self.projection.in_features)
        return self.norm(self.projection(patches)), (rows, columns)
