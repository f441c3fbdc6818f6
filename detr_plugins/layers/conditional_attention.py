"""DAB-DETR's conditional attention, which projects content and position separately."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from .attention import (
    compute_attention_weights,
    get_attention_mask,
    scaled_dot_product_attention,
    split_heads,
)
from .basic import init_xavier, make_xavier_linear
from .tokens import Memory


class _ConditionalAttention(nn.Module):
    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float, *extra_projections: str
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dropout = dropout
        names = ("query", "key", "key_position", "value", *extra_projections)
        self.inputs = nn.ModuleDict({name: nn.Linear(embed_dim, embed_dim) for name in names})
        init_xavier(self.inputs)
        self.output = make_xavier_linear(embed_dim, embed_dim)

    def project_input(self, name: str, x: Tensor) -> Tensor:
        return split_heads(self.inputs[name](x), self.num_heads)

    def apply_attention(
        self, query: Tensor, key: Tensor, features: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        """Attend with a projected `query` and `key`. The values are projected from `features`."""
        value = self.project_input("value", features)
        dropout = self.dropout if self.training else 0.0
        return self.output(scaled_dot_product_attention(query, key, value, attention_mask, dropout))


@MODELS.register_module()
class ConditionalSelfAttention(_ConditionalAttention):
    """DAB-DETR's self-attention, with separate projections of content and position.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        dropout: The dropout probability of the attention weights.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout, "query_position")

    def forward(self, content: Tensor, position: Tensor, allowed: Tensor | None) -> Tensor:
        query = self.project_input("query", content) + self.project_input(
            "query_position", position
        )
        key = self.project_input("key", content) + self.project_input("key_position", position)
        return self.apply_attention(query, key, content, allowed)


@MODELS.register_module()
class ConditionalCrossAttention(_ConditionalAttention):
    """DAB-DETR's cross-attention. Each head concatenates a content term and a positional term.

    `position` has 2 · `width` channels: the query's position, then its modulated sine encoding.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        dropout: The dropout probability of the attention weights.
        with_position: Also add the positions to the content term. The first decoder layer needs
            this, because its queries have no content yet.
    """

    def __init__(self, width: int, heads: int, dropout: float, with_position: bool = False) -> None:
        extra_projections = ("query_sine", "query_position") if with_position else ("query_sine",)
        super().__init__(width, heads, dropout, *extra_projections)

    def _project_query_and_key(
        self, content: Tensor, position: Tensor, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        position, sine_encoding = position.chunk(2, -1)
        query = self.project_input("query", content)
        key = self.project_input("key", memory.features)
        key_position = self.project_input("key_position", memory.position)
        if "query_position" in self.inputs:
            query = query + self.project_input("query_position", position)
            key = key + key_position
        query_sine = self.project_input("query_sine", sine_encoding)
        return torch.cat([query, query_sine], -1), torch.cat([key, key_position], -1)

    def forward(self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        query, key = self._project_query_and_key(content, position, memory)
        return self.apply_attention(query, key, memory.features, get_attention_mask(memory))

    def explain(self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        """Return the (batch, heads, queries, tokens) attention probabilities."""
        query, key = self._project_query_and_key(content, position, memory)
        return compute_attention_weights(query, key, get_attention_mask(memory))
