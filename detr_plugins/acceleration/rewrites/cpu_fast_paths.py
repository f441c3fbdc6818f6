"""Replacing the layers that are slow on a CPU with channels-last inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...ops.linear import Linear
from ...ops.precision import disable_autocast
from .conv_bn_fusion import FusedConvBN
from .fused_norms import fuse_norms


class _Float32Conv(nn.Conv2d):
    """A depthwise convolution's backward pass is two to ten times slower in bf16."""

    def forward(self, input: Tensor) -> Tensor:
        with disable_autocast(input):
            return self._conv_forward(input.float(), self.weight.float(), None).to(input.dtype)


def _subsample_input(stride: Sequence[int], conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _rewrite_conv(conv: Any) -> None:
    if conv.stride != (1, 1) and conv.kernel_size == (1, 1) and conv.padding == (0, 0):
        # With a stride, oneDNN's backward pass is slow and, at a few channels, writes out of bounds.
        conv.register_forward_pre_hook(partial(_subsample_input, conv.stride))
        conv.stride = (1, 1)
    elif conv.groups == conv.in_channels and conv.bias is None and conv.training:
        conv.__class__ = _Float32Conv


def apply_cpu_fast_paths(model: nn.Module) -> None:
    """Rewrite `model` in place. A `FusedConvBN` chooses its own code path."""
    fuse_norms(model)
    fused_convs = {module.conv for module in model.modules() if isinstance(module, FusedConvBN)}
    for module in list(model.modules()):
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif type(module) is nn.Conv2d and module not in fused_convs:
            _rewrite_conv(module)
