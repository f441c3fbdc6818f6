"""Dense multi-head attention.

Every attention over an image is called as `attention(content, position, anchors, memory)`, and
every attention among queries as `attention(content, position, allowed)`. `allowed` is the boolean
attention mask: true where a query may attend to a key.
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..ops.dense_attention import compute_dense_attention
from ..ops.dropout import DropoutFunction, supports_dropout_kernel
from ..ops.linear import linear
from .basic import make_xavier_linear
from .tokens import Memory

# With more keys, the attention weights that are saved for the backward pass take too much memory.
MAX_UNFUSED_KEY_COUNT = 2048


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """Reshape (batch, n, embed_dim) to (batch, heads, n, head_dim)."""
    return x.unflatten(-1, (num_heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape (batch, heads, n, head_dim) to (batch, n, embed_dim)."""
    return x.transpose(1, 2).flatten(2)


def get_attention_mask(memory: Memory) -> Tensor | None:
    """Return a (batch, 1, 1, tokens) mask that excludes padded tokens, or None without padding."""
    return None if memory.padding is None else ~memory.padding[:, None, None]


def compute_attention_weights(query: Tensor, key: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Return the (batch, heads, queries, keys) attention probabilities."""
    logits = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if attention_mask is not None:
        logits = logits.masked_fill(~attention_mask, -torch.inf)
    return logits.softmax(-1)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float
) -> Tensor:
    """Attend with (batch, heads, n, head_dim) inputs, and return (batch, queries, embed_dim)."""
    if supports_dropout_kernel(query, dropout) and query.dtype != torch.bfloat16:
        # With dropout, PyTorch's CPU attention is unfused too. It does upcast bf16 logits.
        weights = compute_attention_weights(query, key, attention_mask)
        output = DropoutFunction.apply(weights, dropout, False) @ value
    else:
        output = compute_dense_attention(query, key, value, attention_mask, dropout)
    return merge_heads(output)


def compute_low_precision_attention(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float
) -> Tensor:
    """Compute `scaled_dot_product_attention` for models that tolerate bf16 logits.

    On a CPU in bf16, two batched matrix products take half the time of the fused kernel.
    """
    is_cpu_bf16 = query.is_cpu and query.dtype == torch.bfloat16
    has_fast_path = is_cpu_bf16 and attention_mask is None and not dropout
    if not has_fast_path or key.shape[2] > MAX_UNFUSED_KEY_COUNT:
        return scaled_dot_product_attention(query, key, value, attention_mask, dropout)
    output_shape = query.shape
    scale = query.shape[3] ** -0.5
    query, key, value = (tensor.flatten(0, 1).contiguous() for tensor in (query, key, value))
    logits = torch.baddbmm(query.new_zeros(()), query, key.mT, beta=0, alpha=scale)
    return merge_heads((logits.softmax(2) @ value).view(output_shape))


class _PackedAttention(nn.Module):
    """Multi-head attention whose query, key and value projections share one weight tensor."""

    attention_function = staticmethod(scaled_dot_product_attention)

    def __init__(self, width: int, heads: int, dropout: float, xavier: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.inputs = make_xavier_linear(width, 3 * width)  # query, key, value
        self.output = make_xavier_linear(width, width)
        if not xavier:
            nn.init.kaiming_uniform_(self.output.weight, a=5**0.5)

    def project_inputs(self, *inputs: Tensor) -> list[Tensor]:
        projections = zip(
            inputs, self.inputs.weight.chunk(3), self.inputs.bias.chunk(3), strict=True
        )
        return [split_heads(linear(x, weight, bias), self.heads) for x, weight, bias in projections]

    def apply_attention(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        query, key, value = self.project_inputs(query, key, value)
        dropout = self.dropout if self.training else 0.0
        return self.output(self.attention_function(query, key, value, attention_mask, dropout))


@MODELS.register_module()
class QuerySelfAttention(_PackedAttention):
    """Self-attention among queries. Positions are added to the queries and keys, not the values.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        dropout: The dropout probability of the attention weights.
        xavier: Use Xavier initialization for the output projection. False initializes it as
            `nn.MultiheadAttention` does.
    """

    def forward(self, content: Tensor, position: Tensor, allowed: Tensor | None) -> Tensor:
        query = key = content + position
        return self.apply_attention(query, key, content, allowed)


@MODELS.register_module()
class GroupSelfAttention(QuerySelfAttention):
    """`QuerySelfAttention` with a CPU fast path for RF-DETR's many small query groups."""

    attention_function = staticmethod(compute_low_precision_attention)


@MODELS.register_module()
class DenseAttention(_PackedAttention):
    """DETR's multi-head attention over every token of the image.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        dropout: The dropout probability of the attention weights.
        xavier: Use Xavier initialization for the output projection. False initializes it as
            `nn.MultiheadAttention` does.
    """

    def forward(
        self, content: Tensor, position: Tensor, anchors: Tensor | None, memory: Memory
    ) -> Tensor:
        key = memory.features + memory.position
        query = content + position
        return self.apply_attention(query, key, memory.features, get_attention_mask(memory))

    def explain(
        self, content: Tensor, position: Tensor, anchors: Tensor | None, memory: Memory
    ) -> Tensor:
        """Return the (batch, heads, queries, tokens) attention probabilities."""
        key = memory.features + memory.position
        query, key, _ = self.project_inputs(content + position, key, memory.features)
        return compute_attention_weights(query, key, get_attention_mask(memory))
