"""The ResNet of the papers' DC5 models."""

from typing import Any

from mmdet.models import ResNet
from mmdet.registry import MODELS


@MODELS.register_module()
class DilatedResNet(ResNet):
    """ResNet-DC5: the last stage is dilated, and stays at stride 16.

    As in torchvision, that stage's first block is not dilated. MMDetection's `dilations` would
    dilate it.

    Args:
        **settings: The arguments of MMDetection's `ResNet`, except `strides` and `dilations`.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2), **settings)
        first_block_conv = self.layer4[0].conv2
        first_block_conv.dilation = first_block_conv.padding = (1, 1)
