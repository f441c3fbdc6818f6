"""Post-norm encoder and decoder layers around any attention."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import Dropout, FeedForward, InputDtypeLayerNorm, init_zeros
from ..layers.tokens import Memory
from .protocols import Positions


class Residual(nn.Module):
    """norm(x + dropout(branch(x, ...)))."""

    def __init__(self, branch: nn.Module, embed_dim: int, dropout: float) -> None:
        super().__init__()
        self.branch = branch
        self.dropout = Dropout(dropout)
        self.norm = InputDtypeLayerNorm(embed_dim)

    def forward(self, x: Tensor, *branch_inputs: object) -> Tensor:
        return self.norm(x + self.dropout(self.branch(x, *branch_inputs)))


class GatedResidual(nn.Module):
    """norm(g₁ · x + g₂ · branch(x, ...)). The gates are computed from both summands."""

    def __init__(self, branch: nn.Module, embed_dim: int, dropout: float) -> None:
        super().__init__()
        self.branch = branch
        self.dropout = Dropout(dropout)
        self.norm = InputDtypeLayerNorm(embed_dim)
        self.gate = nn.Linear(2 * embed_dim, 2 * embed_dim)
        init_zeros(self.gate)

    def forward(self, x: Tensor, *branch_inputs: object) -> Tensor:
        branch_output = self.dropout(self.branch(x, *branch_inputs)).to(x.dtype)
        gates = self.gate(torch.cat([x, branch_output], -1)).sigmoid()
        input_gate, branch_gate = gates.chunk(2, -1)
        return self.norm(input_gate * x + branch_gate * branch_output)


class EncoderLayer(nn.Module):
    compiled_methods = ("forward",)

    def __init__(
        self, attention: nn.Module, feed_forward: FeedForward, embed_dim: int, dropout: float
    ) -> None:
        super().__init__()
        self.attention = Residual(attention, embed_dim, dropout)
        self.feed_forward = Residual(feed_forward, embed_dim, dropout)

    def forward(self, memory: Memory, anchors: Tensor | None) -> Tensor:
        return self.feed_forward(self.attention(memory.features, memory.position, anchors, memory))


class TransformerEncoder(nn.ModuleList):
    """The default `Encoder`: a stack of `EncoderLayer`."""

    def forward(self, memory: Memory, positions: Positions) -> Memory:
        anchors = memory.scale(memory.compute_token_centers()) if self else None
        for layer in self:
            layer_input = memory._replace(position=positions.for_encoder(memory))
            memory = memory._replace(features=layer(layer_input, anchors))
        return memory


@MODELS.register_module()
class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and a feed-forward network, each in a post-norm residual.

    The transformer supplies every argument.

    Args:
        self_attention: The attention among queries.
        cross_attention: The attention over the image tokens.
        feed_forward: The feed-forward network.
        width: The embedding dimension.
        dropout: The dropout probability of each branch's output.
    """

    compiled_methods = ("forward",)

    def __init__(
        self,
        self_attention: nn.Module,
        cross_attention: nn.Module,
        feed_forward: FeedForward,
        width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.self_attention = Residual(self_attention, width, dropout)
        self.cross_attention: nn.Module = Residual(cross_attention, width, dropout)
        self.feed_forward = Residual(feed_forward, width, dropout)

    def forward(
        self,
        state: Tensor,
        self_position: Tensor,
        cross_position: Tensor,
        anchors: Tensor | None,
        memory: Memory,
        allowed: Tensor | None,
        groups: int = 1,
    ) -> Tensor:
        """Update the queries' `state`. `allowed` is the self-attention mask."""
        shape = state.shape
        if groups > 1:  # Groups move to the batch axis. A mask would cost `groups` times as much.
            grouped_shape = shape[0] * groups, -1, shape[2]
            state = state.reshape(grouped_shape)
            self_position = self_position.expand(shape).reshape(grouped_shape)
        state = self.self_attention(state, self_position, allowed).view(shape)
        return self.feed_forward(self.cross_attention(state, cross_position, anchors, memory))


@MODELS.register_module()
class GatedDecoderLayer(DecoderLayer):
    """D-FINE's decoder layer, with a gate instead of the cross-attention's residual sum.

    Its states stay in fp32, so they need no clamp to fp16's range.

    Args:
        cross_attention: The attention over the image tokens.
        width: The embedding dimension.
        dropout: The dropout probability of each branch's output.
        **branches: `self_attention` and `feed_forward`, for `DecoderLayer`.
    """

    def __init__(
        self, cross_attention: nn.Module, width: int, dropout: float, **branches: Any
    ) -> None:
        super().__init__(cross_attention=cross_attention, width=width, dropout=dropout, **branches)
        self.cross_attention = GatedResidual(cross_attention, width, dropout)


def init_identical_layers(layers: nn.ModuleList, xavier: bool) -> None:
    """Copy the first layer's weights to the others.

    Without `xavier`, they first get PyTorch's default initialization, as in Anchor DETR.
    """
    if not xavier:
        for name, module in layers[0].named_modules():
            # PyTorch's attention packs its `inputs` too, and uses Xavier initialization for those.
            if isinstance(module, nn.Linear) and not name.endswith("inputs"):
                nn.init.kaiming_uniform_(module.weight, a=5**0.5)
    for layer in layers:
        layer.load_state_dict(layers[0].state_dict())
