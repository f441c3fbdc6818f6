"""Pixel decoders, which compute the high-resolution features that masks are predicted from."""

from collections.abc import Sequence

from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import InputDtypeGroupNorm, resize_feature_map
from ..layers.tokens import Memory


@MODELS.register_module()
class LateralPixelDecoder(nn.Module):
    """Mask DINO's mask features at stride 4, from the encoder's finest level and the backbone's.

    Like the authors' pixel decoder, it returns the levels in coarse-to-fine order.

    Args:
        width: The embedding dimension.
        lateral_channels: The number of channels of the backbone's feature map at stride 4.
    """

    compiled_methods = ("forward",)

    def __init__(self, width: int, lateral_channels: int = 256) -> None:
        super().__init__()
        lateral_conv = nn.Conv2d(lateral_channels, width, 1, bias=False)
        blend_conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.lateral = nn.Sequential(lateral_conv, InputDtypeGroupNorm(32, width))
        self.blend = nn.Sequential(
            blend_conv, InputDtypeGroupNorm(32, width), nn.ReLU(inplace=True)
        )
        self.output = nn.Conv2d(width, width, 1)
        for conv in (lateral_conv, blend_conv, self.output):
            nn.init.kaiming_uniform_(conv.weight, a=1)
        nn.init.zeros_(self.output.get_parameter("bias"))

    def forward(self, memory: Memory, laterals: Sequence[Tensor]) -> Memory:
        lateral = self.lateral(laterals[-1])
        upsampled = resize_feature_map(memory.maps()[0], lateral.shape[2:], "bilinear")
        memory = memory.reverse_levels()
        return memory._replace(pixels=self.output(self.blend(lateral + upsampled)))


@MODELS.register_module()
class EnlargedMemory(nn.Module):
    """RF-DETR's mask features: the finest level, upsampled bilinearly.

    Args:
        width: Unused. Every pixel decoder is built with it.
        scale: The upsampling factor.
    """

    def __init__(self, width: int, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, memory: Memory, laterals: Sequence[Tensor]) -> Memory:
        size = [self.scale * length for length in memory.sizes[0]]
        return memory._replace(pixels=resize_feature_map(memory.maps()[0], size, "bilinear"))
