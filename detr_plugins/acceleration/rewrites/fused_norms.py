"""Rewriting BatchNorms in training mode, so that one operator also applies the following layers."""

from typing import Any

import torch
from torch import Tensor, nn

from ...backbones.hgnet import ScalarAffine
from ...ops.norms import ACTIVATIONS, FusedNormFunction, RunningStatistics, supports_fused_norm
from .conv_block_adapter import ConvBlock


class FusedNorm(nn.BatchNorm2d):
    activation: nn.Module
    scalar_affine: ScalarAffine | None

    def forward(self: Any, input: Tensor) -> Tensor:
        affine = self.scalar_affine
        if not supports_fused_norm(input):
            output = self.activation(super().forward(input))
            return output if affine is None else affine(output)
        scalars = None if affine is None else torch.cat([affine.scale, affine.bias])
        activation = ACTIVATIONS.index(type(self.activation))
        statistics = RunningStatistics(
            self.running_mean, self.running_var, self.num_batches_tracked, self.momentum
        )
        return FusedNormFunction.apply(
            input, self.weight, self.bias, scalars, activation, self.eps, statistics
        )


def _convert_norm(norm: Any, activation: nn.Module, scalar_affine: ScalarAffine | None) -> None:
    norm.__class__ = FusedNorm
    norm.activation = activation
    norm.scalar_affine = scalar_affine


def is_fusable_norm(module: nn.Module) -> bool:
    if type(module) is not nn.BatchNorm2d or not module.training:
        return False
    return module.affine and module.track_running_stats and module.momentum is not None


def fuse_norms(model: nn.Module) -> None:
    """Rewrite `model` in place."""
    for module in list(model.modules()):
        block = ConvBlock.from_module(module)
        if is_fusable_norm(module):
            _convert_norm(module, nn.Identity(), None)
        elif block and is_fusable_norm(block.norm) and type(block.activation) in ACTIVATIONS:
            _convert_norm(block.norm, *block.pop_activation_and_affine())
