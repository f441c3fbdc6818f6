"""Random convolutional blocks, for comparing their rewrites with the originals."""

import torch
from timm.models.hgnet import ConvBNAct
from torch import nn

from detr_plugins.backbones.hgnet import ScalarAffine
from detr_plugins.layers.conv_blocks import ConvNorm, CSPRepLayer


def make_random_block(seed, channel_count):
    torch.manual_seed(seed)
    if seed % 2:
        block = ConvNorm(4, channel_count, 3, [None, "relu", "silu", "gelu"][seed // 2 % 4])
    elif seed % 8:
        block = ConvBNAct(4, channel_count, 3)
        block.lab = ScalarAffine()
    else:
        block = CSPRepLayer(4, channel_count, channel_count, 2, "silu")
    for parameter in block.parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter)  # An affine's scale then has either sign.
    return nn.Sequential(block)


def assert_relative_error(actual, expected, tolerance):
    assert (actual - expected).norm() <= tolerance * expected.norm()
