"""RT-DETR's backbone."""

from typing import Any

from mmdet.models import ResNetV1d
from mmdet.registry import MODELS
from torch import nn


@MODELS.register_module()
class ResNetD(ResNetV1d):
    """RT-DETR's ResNet-D: every stage starts with a projection shortcut, also at depths 18 and 34.

    Args:
        depth: 18, 34, 50, 101 or 152.
        blocks: The number of blocks in each stage, instead of those of `depth`.
        **settings: Any other argument of MMDetection's `ResNetV1d`.
    """

    def __init__(self, depth: int, blocks: list[int] | None = None, **settings: Any) -> None:
        if blocks is not None and depth in ResNetV1d.arch_settings:
            block_type, _ = ResNetV1d.arch_settings[depth]
            self.arch_settings = {depth: (block_type, tuple(blocks))}
        super().__init__(depth=depth, **settings)
        first_block = self.layer1[0]
        if first_block.downsample is None:
            channels = first_block.conv1.in_channels
            conv = nn.Conv2d(channels, channels, 1, bias=False)
            norm = type(first_block.norm1)(channels)
            nn.init.dirac_(conv.weight)  # ImageNet weights have no such layer.
            norm.requires_grad_(first_block.norm1.weight.requires_grad)
            first_block.downsample = nn.Sequential(nn.Identity(), conv, norm)
            self._freeze_stages()
        first_block.downsample[0] = nn.Identity()  # Replaces a 1×1 average pooling.
