"""A new variant: anchors lie on a fixed grid, and content is sampled there from the finest level."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import nn

from detr_plugins.layers.tokens import Queries


@MODELS.register_module()
class GridQueries(nn.Module):
    """Queries on a square grid, with learned positions.

    Args:
        width: The embedding dimension.
        count: The number of queries, which is rounded to a square number.
    """

    def __init__(self, width, count):
        super().__init__()
        grid_size = round(count**0.5)
        coordinates = (torch.arange(grid_size) + 0.5) / grid_size
        self.register_buffer("points", torch.cartesian_prod(coordinates, coordinates))
        self.position = nn.Parameter(torch.randn(len(self.points), width))

    def forward(self, memory, head):
        batch_size = memory.features.shape[0]
        anchors = self.points.expand(batch_size, -1, -1)
        grid = 2 * memory.scale(anchors)[:, :, :1] - 1
        finest_level = memory.maps()[0].float()
        content = F.grid_sample(finest_level, grid, align_corners=False)[..., 0].transpose(1, 2)
        return Queries(content, self.position.expand(batch_size, -1, -1), anchors), None
