"""Dynamic DETR's convolutional encoder."""

from mmdet.models.necks.dyhead import DyHeadBlock
from mmdet.registry import MODELS
from torch import nn

from ..layers.deformable_convolution import DeformableConv
from ..layers.tokens import Memory, as_tokens
from .protocols import Positions


@MODELS.register_module()
class DynamicEncoder(nn.ModuleList):
    """Dynamic Head's scale, spatial and channel attention, without mmcv's compiled operators.

    Args:
        width: The embedding dimension.
        blocks: The number of Dynamic Head blocks.
        backend: The backend of `ops.deformable_attention`, which computes the deformable convolutions.
    """

    def __init__(self, width: int, blocks: int = 6, backend: str = "auto") -> None:
        super().__init__(DyHeadBlock(width, width) for _ in range(blocks))
        for block in self:
            for name, stride in (("low", 2), ("mid", 1), ("high", 1)):
                spatial_conv = block.get_submodule(f"spatial_conv_{name}")
                spatial_conv.conv = DeformableConv(width, stride, backend)

    def forward(self, memory: Memory, positions: Positions) -> Memory:
        feature_maps = memory.maps()
        for block in self:
            feature_maps = [level.to(memory.features.dtype) for level in block(feature_maps)]
        memory = memory._replace(features=as_tokens(feature_maps))
        return memory._replace(packed_levels=memory.pack_levels())
