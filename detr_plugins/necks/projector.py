"""RF-DETR's neck, which fuses a ViT's feature maps into the decoder's single level."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import LayerNorm2d


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, LayerNorm2d(out_channels, 1e-6), nn.SiLU())


@MODELS.register_module()
class Projector(nn.Module):
    """RF-DETR's C2f block, which fuses feature maps of equal size into one.

    It splits their projection into two halves, passes the second through a chain of bottlenecks,
    and projects the concatenation of both halves and every bottleneck's output.

    Args:
        in_channels: The number of channels of each input feature map.
        out_channels: The number of output channels.
        depth: The number of bottlenecks.
    """

    compiled_methods = ("forward",)

    def __init__(self, in_channels: Sequence[int], out_channels: int = 256, depth: int = 3) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.entry = _build_conv_block(sum(in_channels), out_channels, 1)
        self.steps = nn.ModuleList(
            nn.Sequential(
                _build_conv_block(hidden_channels, hidden_channels, 3),
                _build_conv_block(hidden_channels, hidden_channels, 3),
            )
            for _ in range(depth)
        )
        self.exit = _build_conv_block((2 + depth) * hidden_channels, out_channels, 1)
        self.norm = LayerNorm2d(out_channels, 1e-6)

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor]:
        features = list(self.entry(torch.cat(list(feature_maps), 1)).chunk(2, 1))
        for step in self.steps:
            features.append(step(features[-1]))
        return (self.norm(self.exit(torch.cat(features, 1))),)
