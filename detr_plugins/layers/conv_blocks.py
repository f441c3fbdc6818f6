"""The convolutional blocks of RT-DETR's and D-FINE's encoder."""

import torch
from torch import Tensor, nn

from .basic import ACTIVATIONS


class ConvNorm(nn.Module):
    """A convolution without bias, BatchNorm and an optional activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        activation: str | None = None,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = ACTIVATIONS[activation]() if activation else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))


class RepVggBlock(nn.Module):
    """The sum of a 3×3 and a 1×1 convolution. For inference, they are fused into one."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = ConvNorm(channels, channels, 3)
        self.narrow = ConvNorm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) + self.narrow(x)


class CSPRepLayer(nn.Module):
    """The sum of two projections of the input, of which one passes through `depth` RepVGG blocks."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, depth: int, activation: str
    ) -> None:
        super().__init__()
        self.entry = ConvNorm(in_channels, hidden_channels, 1, activation)
        self.bypass = ConvNorm(in_channels, hidden_channels, 1, activation)
        self.blocks = nn.ModuleList(RepVggBlock(hidden_channels) for _ in range(depth))
        self.activation = ACTIVATIONS[activation]()
        self.exit: nn.Module = nn.Identity()
        if hidden_channels != out_channels:
            self.exit = ConvNorm(hidden_channels, out_channels, 1, activation)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.entry(x)
        for block in self.blocks:
            hidden = self.activation(block(hidden))
        return self.exit(hidden + self.bypass(x))


class RepNCSPELAN4(nn.Module):
    """D-FINE's fusion block. It concatenates the projected input and the outputs of two steps.

    The first step reads the second half of the input's channels, and the second step its output.
    """

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, depth: int, activation: str
    ) -> None:
        super().__init__()
        self.entry = ConvNorm(in_channels, in_channels, 1, "silu")
        self.steps = nn.ModuleList(
            nn.Sequential(
                CSPRepLayer(step_channels, hidden_channels, hidden_channels, depth, activation),
                ConvNorm(hidden_channels, hidden_channels, 3, "silu"),
            )
            for step_channels in (in_channels // 2, hidden_channels)
        )
        self.exit = ConvNorm(in_channels + 2 * hidden_channels, out_channels, 1, "silu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        first_output = self.steps[0](x[:, x.shape[1] // 2 :])
        second_output = self.steps[1](first_output)
        return self.exit(torch.cat([x, first_output, second_output], 1))
