"""Conv-BN fusion: of a ResNet's frozen BatchNorms, and for prediction of all the others."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from ...layers.conv_blocks import RepVggBlock
from ...ops.convolutions import apply_conv, apply_conv_relu
from .conv_block_adapter import ConvBlock


def _compute_scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the factor of a convolution's weight, and its bias, for a norm in evaluation mode."""
    scale = (norm.weight * (norm.running_var + norm.eps).rsqrt()).detach()
    shift = (norm.bias - norm.running_mean * scale).detach()
    return scale[:, None, None, None], shift


class FusedConvBN(nn.Module):
    """relu(norm(conv(x)) + residual). `ComputeModel` keeps `conv.weight` multiplied by `scale`."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm
        self.scale, self.shift = _compute_scale_and_shift(norm)

    def reload_norm(self, shortcut: "FusedConvBN | None" = None) -> None:
        """Update in place, because graphs hold the addresses. Adding the shortcut's shift is free."""
        scale, shift = _compute_scale_and_shift(self.norm)
        if shortcut is not None:
            _, shortcut_shift = _compute_scale_and_shift(shortcut.norm)
            shift = shift + shortcut_shift
        self.scale.copy_(scale)
        self.shift.copy_(shift)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return apply_conv_relu(x, self.conv, self.shift, residual)


class FusedResidualBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        conv_count = 3 if isinstance(block, Bottleneck) else 2
        self.convs = nn.ModuleList(
            FusedConvBN(getattr(block, f"conv{number}"), getattr(block, f"norm{number}"))
            for number in range(1, conv_count + 1)
        )
        downsample_layers = list(block.downsample or ())
        self.pooling = nn.Sequential(*downsample_layers[:-2])
        self.shortcut = FusedConvBN(*downsample_layers[-2:]) if downsample_layers else None

    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else apply_conv(self.pooling(x), self.shortcut.conv)
        *inner_convs, last_conv = self.convs
        for conv in inner_convs:
            x = conv(x)
        return last_conv(x, residual)


def _is_fusable_resnet(backbone: nn.Module) -> bool:
    if not isinstance(backbone, ResNet):
        return False
    blocks = [block for name in backbone.res_layers for block in getattr(backbone, name)]
    norms = [module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d)]
    norms.append(backbone.stem[1] if backbone.deep_stem else backbone.norm1)  # It has any type.
    return (
        all(type(block) in (BasicBlock, Bottleneck) for block in blocks)
        and not (backbone.dcn or backbone.plugins or backbone.conv_cfg)
        and all(type(norm) is nn.BatchNorm2d and not norm.training for norm in norms)
        and not (backbone.training and any(norm.weight.requires_grad for norm in norms))
    )


def fuse_resnet_norms(backbone: Any) -> None:
    """Rewrite a standard ResNet in place, for its current mode. Other backbones do not change."""
    if not _is_fusable_resnet(backbone):
        return
    if backbone.deep_stem:
        backbone.stem = nn.Sequential(*map(FusedConvBN, backbone.stem[0::3], backbone.stem[1::3]))
    else:
        backbone.conv1 = FusedConvBN(backbone.conv1, backbone.norm1)
        setattr(backbone, backbone.norm1_name, nn.Identity())
        backbone.relu = nn.Identity()
    for name in backbone.res_layers:
        setattr(backbone, name, nn.Sequential(*map(FusedResidualBlock, getattr(backbone, name))))
    for module in backbone.modules():
        if isinstance(module, nn.Conv2d):  # Frozen stages would otherwise be in evaluation mode.
            module.training = backbone.training


class MergedConv(nn.Conv2d):
    """A sum of (conv, norm) branches as one convolution. The first has the largest kernel."""

    def __init__(self, *branches: tuple[Any, Any]) -> None:
        conv, _ = branches[0]
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
        tensor_options = {"device": conv.weight.device, "dtype": conv.weight.dtype}
        with torch.random.fork_rng([]):  # The initialization must not advance a run's generator.
            super().__init__(conv.in_channels, conv.out_channels, *geometry, **tensor_options)
        self.branches = (
            branches  # Not submodules, so they keep the master model's dtype and layout.
        )
        self.requires_grad_(False).eval()
        self.reload_norm()

    @torch.no_grad()
    def reload_norm(self) -> None:
        weights = []
        shifts = []
        for conv, norm in self.branches:
            scale, shift = _compute_scale_and_shift(norm)
            padding = (self.kernel_size[0] - conv.kernel_size[0]) // 2
            weights.append(F.pad(conv.weight * scale, [padding] * 4))
            shifts.append(shift)
        self.weight.copy_(torch.stack(weights).sum(0))
        self.get_parameter("bias").copy_(torch.stack(shifts).sum(0))


def merge_conv_bn_branches(model: Any) -> None:
    """Rewrite the real-time models' blocks in place, for prediction."""
    for name, child in model.named_children():
        if isinstance(child, RepVggBlock):
            branches = [(branch.conv, branch.norm) for branch in (child.wide, child.narrow)]
            setattr(model, name, MergedConv(*branches))
        elif (block := ConvBlock.from_module(child)) and type(child.conv) is nn.Conv2d:
            child.conv = MergedConv((child.conv, block.pop_norm()))
        else:
            merge_conv_bn_branches(child)


def reload_norms(model: nn.Module) -> None:
    for module in reversed(list(model.modules())):  # Each block comes after its convolutions.
        if isinstance(module, (FusedConvBN, MergedConv)):
            module.reload_norm()
        elif isinstance(module, FusedResidualBlock):
            convs = [conv for conv in module.convs.modules() if isinstance(conv, FusedConvBN)]
            convs[-1].reload_norm(module.shortcut)
