"""Dynamic DETR's cross-attention: a dynamic convolution of the RoI features of each query's box."""

from itertools import accumulate

import torch
from mmdet.models.layers import DynamicConv
from mmdet.registry import MODELS
from torch import Tensor, nn
from torchvision.ops import roi_align

from ..ops.boxes import cxcywh_to_xyxy
from ..ops.precision import disable_autocast
from .basic import init_xavier
from .deformable_attention import Samples
from .tokens import Memory, arange_like


@MODELS.register_module()
class RegionAttention(nn.Module):
    """RoIAlign, two 1×1 convolutions whose weights the query predicts, and a projection.

    Args:
        width: The embedding dimension.
        heads: Unused. Every attention is built with it.
        dropout: Unused. Every attention is built with it.
        filters: The number of channels after each convolution.
        bins: The height and width of RoIAlign's output.
        finest_cells: A box is pooled from the finest level if the square root of its area, in
            pixels of that level, is under twice this value. Each doubling selects the next level.
    """

    def __init__(
        self,
        width: int,
        heads: int = 1,
        dropout: float = 0.0,
        filters: int = 32,
        bins: int = 7,
        finest_cells: float = 14,
    ) -> None:
        super().__init__()
        self.bins = bins
        self.finest_cells = finest_cells
        self.filter = DynamicConv(width, filters, filters, bins, with_proj=False)
        self.output = nn.Sequential(
            nn.Linear(bins * bins * filters, width), nn.LayerNorm(width), nn.ReLU()
        )
        init_xavier(self)

    def _assign_levels(self, anchors: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Return clipped xyxy boxes, and the one-hot (batch, queries, levels) level of each."""
        boxes = cxcywh_to_xyxy(anchors[:, :, 0].detach()).clamp(0, 1)
        level_count = len(memory.sizes)
        finest_height, finest_width = memory.sizes[0]
        box_width, box_height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
        box_scale = (box_width * finest_width * box_height * finest_height).sqrt()
        level = (box_scale / self.finest_cells + 1e-6).log2().floor().clamp(0, level_count - 1)
        return boxes, (level[..., None] == arange_like(level_count, level)).to(boxes.dtype)

    def pool_regions(self, anchors: Tensor, memory: Memory) -> Tensor:
        """Return (batch · queries, embed_dim, bins, bins) RoI features.

        All levels are packed into one feature map, so that no shape depends on the number of boxes
        per level. Each level has replicated borders there, which is what RoIAlign assumes.
        """
        boxes, level_one_hot = self._assign_levels(anchors, memory)
        packed_levels = memory.packed_levels
        if packed_levels is None:
            packed_levels = memory.pack_levels()
        x_offsets = accumulate((width + 2 for _, width in memory.sizes), initial=1)
        packed_boxes = torch.zeros_like(boxes)
        for is_on_level, x_offset, (height, width) in zip(
            level_one_hot.unbind(-1), x_offsets, memory.sizes, strict=False
        ):
            x = boxes[..., 0::2] * width + x_offset
            y = boxes[..., 1::2] * height + 1
            level_boxes = torch.stack([x, y], -1).flatten(-2)
            packed_boxes = packed_boxes + is_on_level[..., None] * level_boxes
        batch_size, query_count, _ = boxes.shape
        image_indices = arange_like(batch_size, boxes)[:, None, None].expand(-1, query_count, 1)
        rois = torch.cat([image_indices, packed_boxes], -1).flatten(0, 1)
        with disable_autocast(packed_levels):
            features = packed_levels.to(rois.dtype)
            return roi_align(features, rois, self.bins, sampling_ratio=2, aligned=True)

    def forward(self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        query = (content + position).flatten(0, 1)
        features = self.filter(query, self.pool_regions(anchors, memory))
        return self.output(features.flatten(1)).view(content.shape)

    def explain(
        self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory
    ) -> Samples:
        """Return the bin centers, as the sampling points of one head."""
        boxes, level_one_hot = self._assign_levels(anchors, memory)
        steps = (arange_like(self.bins, boxes) + 0.5) / self.bins
        grid = torch.cartesian_prod(steps, steps).flip(1)
        centers = torch.lerp(boxes[..., None, :2], boxes[..., None, 2:], grid)
        weights = level_one_hot[:, :, None, :, None].expand(-1, -1, -1, -1, len(grid)) / len(grid)
        locations = centers[:, :, None, None].expand(*weights.shape, 2)
        return Samples.from_level_coordinates(anchors, locations, weights, memory)
