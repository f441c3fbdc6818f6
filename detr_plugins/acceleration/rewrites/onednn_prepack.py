"""Prediction on a CPU: convolutions with fused post-ops, on weights that oneDNN has prepacked."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...backbones.hgnet import ScalarAffine
from ...layers.conv_blocks import CSPRepLayer
from .conv_block_adapter import ConvBlock
from .conv_bn_fusion import FusedConvBN, FusedResidualBlock, MergedConv

_POST_OPS = {nn.Identity: "none", nn.ReLU: "relu", nn.SiLU: "swish"}


class PrepackedConv(nn.Module):
    """affine(activation(conv(x) + residual)). An `affine` or a residual requires a ReLU.

    The best weight layout depends on the input's shape, so the weights are repacked when it changes.
    """

    def __init__(
        self, layer: MergedConv | FusedConvBN, activation: str, affine: ScalarAffine | None = None
    ) -> None:
        super().__init__()
        self.layer = layer
        self.activation = activation
        self.affine = affine
        self.packed_input_shape: torch.Size | None = None

    def _pack_weights(self, input_shape: torch.Size) -> None:
        layer: Any = self.layer
        conv = layer.conv if type(layer) is FusedConvBN else layer
        bias = layer.shift if type(layer) is FusedConvBN else layer.bias
        weight = conv.weight
        post_op: tuple[str, list[float]] = (self.activation, [])
        if self.affine is not None:
            # scale · relu(x) + shift is scale · x + shift, clamped at `shift` on one side.
            scale = self.affine.scale.item()
            shift = self.affine.bias.item()
            weight = weight * scale
            bias = (bias.float() * scale + shift).to(bias.dtype)
            post_op = ("hardtanh", [shift, math.inf] if scale > 0 else [-math.inf, shift])
        geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        packed_weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
        self._operands = (packed_weight, bias, *geometry)
        self._post_op = post_op
        self.packed_input_shape = input_shape

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.shape != self.packed_input_shape:
            self._pack_weights(x.shape)
        x = x.to(self._operands[0].dtype, memory_format=torch.channels_last)
        operator = torch.ops.mkldnn._convolution_pointwise
        if residual is None:
            return operator.default(x, *self._operands, *self._post_op, None)
        return operator.binary(x, residual, *self._operands, "add", None, *self._post_op, None)


class _MaxPool2x2(nn.Module):
    """Max pooling with stride 1. torch's is not vectorized on HGNet's few channels."""

    def forward(self, x: Tensor) -> Tensor:
        x = torch.maximum(x[:, :, :-1], x[:, :, 1:])
        return torch.maximum(x[..., :-1], x[..., 1:])


def prepack_convolutions(model: Any) -> None:
    """Rewrite `model` in place, after `fuse_resnet_norms` and `merge_conv_bn_branches`."""
    for name, child in model.named_children():
        if isinstance(child, FusedConvBN):
            setattr(model, name, PrepackedConv(child, "relu"))
        elif isinstance(child, FusedResidualBlock):
            prepack_convolutions(child.convs)  # The last of these adds the shortcut's shift.
        elif (block := ConvBlock.from_module(child)) and isinstance(child.conv, MergedConv):
            if activation := _POST_OPS.get(type(block.activation)):
                _, affine = block.pop_activation_and_affine()
                child.conv = PrepackedConv(child.conv, activation, affine)
        elif type(child) is nn.MaxPool2d and (child.kernel_size, child.stride) == (2, 1):
            setattr(model, name, _MaxPool2x2())
        else:
            prepack_convolutions(child)
    if isinstance(model, CSPRepLayer) and (activation := _POST_OPS.get(type(model.activation))):
        merged_convs: Any = model.blocks
        model.blocks = nn.ModuleList(PrepackedConv(conv, activation) for conv in merged_convs)
        model.activation = nn.Identity()


def invalidate_prepacked_weights(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PrepackedConv):
            module.packed_input_shape = None
