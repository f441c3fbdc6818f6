"""Normalization, linear and dropout layers that every model shares, and their initialization."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.dropout import DropoutFunction, supports_dropout_kernel
from ..ops.linear import linear
from ..ops.precision import disable_autocast, upcast_to_fp32

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "prelu": nn.PReLU,
    "gelu": nn.GELU,
    "silu": partial(nn.SiLU, inplace=True),
}


class InputDtypeLayerNorm(nn.LayerNorm):
    """LayerNorm in its input's dtype. Autocast's fp32 output would double the memory traffic."""

    def forward(self, input: Tensor) -> Tensor:
        with disable_autocast(input):
            weight = self.weight.to(input.dtype)
            bias = self.bias.to(input.dtype)
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class LayerNorm2d(InputDtypeLayerNorm):
    """LayerNorm over the channels of a (batch, channels, height, width) feature map."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, 3)).movedim(3, 1)


class InputDtypeGroupNorm(nn.GroupNorm):
    """GroupNorm in its input's dtype. Autocast's fp32 output would double the memory traffic."""

    def forward(self, input: Tensor) -> Tensor:
        with disable_autocast(input):
            weight = self.weight.to(input.dtype)
            bias = self.bias.to(input.dtype)
            return F.group_norm(input, self.num_groups, weight, bias, self.eps)


class Float32Linear(nn.Linear):
    """A linear layer that stays in fp32 under autocast, for coordinates and scores."""

    def forward(self, input: Tensor) -> Tensor:
        with disable_autocast(input):
            return linear(upcast_to_fp32(input), self.weight, self.bias)


class Dropout(nn.Dropout):
    """Dropout after an optional activation. Its CPU kernel is faster, and fuses a ReLU."""

    def forward(self, input: Tensor, activation: nn.Module | None = None) -> Tensor:
        uses_cpu_kernel = self.training and supports_dropout_kernel(input, self.p)
        fuses_relu = uses_cpu_kernel and isinstance(activation, nn.ReLU)
        if activation is not None and not fuses_relu:
            input = activation(input)
        if uses_cpu_kernel:
            return DropoutFunction.apply(input, self.p, fuses_relu)
        return super().forward(input)


class DropPath(nn.Module):
    """Stochastic depth per image. The probability is a tensor, so blocks share one compiled graph."""

    keep_probability: Tensor

    def __init__(self, drop_probability: float) -> None:
        super().__init__()
        keep_probability = torch.tensor(1 - drop_probability)
        self.register_buffer("keep_probability", keep_probability, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        is_kept = torch.rand(x.shape[0], 1, 1, device=x.device) < self.keep_probability
        return x * (is_kept / self.keep_probability).to(x.dtype)


class MLP(nn.Module):
    """Linear layers with activations between them. `dims` run from the input's to the output's."""

    def __init__(
        self,
        dims: Sequence[int],
        last_layer_type: type[nn.Linear] = nn.Linear,
        first_layer_type: type[nn.Linear] = nn.Linear,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.activation = {"relu": F.relu, "silu": F.silu}[activation]
        layer_types = [first_layer_type, *[nn.Linear] * (len(dims) - 3), last_layer_type]
        self.layers = nn.ModuleList(
            layer_type(in_dim, out_dim)
            for layer_type, (in_dim, out_dim) in zip(layer_types, pairwise(dims), strict=True)
        )

    @property
    def last_layer(self) -> nn.Linear:
        return cast(nn.Linear, self.layers[-1])

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, last_layer = self.layers
        for layer in hidden_layers:
            x = self.activation(layer(x))
        return last_layer(x)


class FeedForward(nn.Module):
    def __init__(
        self, embed_dim: int, hidden_dim: int, activation: str, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.expand = nn.Linear(embed_dim, hidden_dim)
        self.activation = ACTIVATIONS[activation]()
        self.dropout = Dropout(dropout)
        self.reduce = nn.Linear(hidden_dim, embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        # With 2-D input, `hidden` is not a view, which autograd would copy for an in-place activation.
        hidden = self.expand(x.flatten(0, -2))
        return self.reduce(self.dropout(hidden, self.activation)).view(x.shape)


def apply_grouped_linear(layers: Iterable[Any], x: Tensor) -> Tensor:
    """Apply linear layer i to `x[i]` of (groups, ..., embed_dim), in one batched matrix product."""
    layers = list(layers)
    # Unlike `stack`, `cat` gives each weight a contiguous gradient, so that one call copies them all.
    weights = torch.cat([layer.weight for layer in layers]).unflatten(0, (len(layers), -1)).mT
    biases = torch.stack([layer.bias for layer in layers])[:, None]
    with disable_autocast(x) if isinstance(layers[0], Float32Linear) else nullcontext():
        inputs = x.flatten(1, -2).to(weights.dtype)
        return torch.baddbmm(biases, inputs, weights).unflatten(1, x.shape[1:-1])


def init_xavier(module: nn.Module) -> None:
    """Initialize every weight matrix from Xavier's uniform distribution."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)


def init_zeros(module: nn.Module) -> None:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


def make_xavier_linear(
    in_features: int, out_features: int, layer_type: type[nn.Linear] = nn.Linear
) -> nn.Linear:
    layer = layer_type(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def resize_feature_map(feature_map: Tensor, size: Sequence[int], mode: str = "nearest") -> Tensor:
    """Interpolate in the input's dtype. CUDA autocast would upcast it to fp32."""
    with disable_autocast(feature_map):
        return F.interpolate(feature_map, tuple(size), mode=mode)


def get_running_statistics(model: nn.Module) -> list[Tensor]:
    """Return the buffers of the BatchNorm layers that are in training mode."""
    return [
        buffer
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
        for buffer in module.buffers()
    ]
