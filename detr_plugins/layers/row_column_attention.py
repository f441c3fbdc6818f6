"""Anchor DETR's row-column decoupled attention."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..ops.linear import linear
from .attention import compute_attention_weights, merge_heads, split_heads
from .basic import Dropout, make_xavier_linear
from .tokens import Memory


@MODELS.register_module()
class RowColumnAttention(nn.Module):
    """Anchor DETR's attention over one feature map: a softmax over columns and one over rows.

    Positions have 2 · `width` channels: the x encoding, then the y encoding.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        dropout: The dropout probability of the attention weights.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.inputs = make_xavier_linear(width, 5 * width)  # query x, query y, key x, key y, value
        self.dropout = Dropout(dropout)
        self.output = make_xavier_linear(width, width)

    def _compute_weights_and_value(
        self, content: Tensor, position: Tensor, memory: Memory
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights over x and over y, and the (batch, heads, tokens, head_dim) value."""
        (size,) = memory.sizes
        feature_map = memory.features.unflatten(1, size)
        key_position_x, key_position_y = memory.position.unflatten(1, size).chunk(2, -1)
        query_position_x, query_position_y = position.chunk(2, -1)
        # Averaging before the projection gives the same keys as after it, with far fewer FLOPs.
        key_x = feature_map.mean(1) + key_position_x[:, 0]
        key_y = feature_map.mean(2) + key_position_y[:, :, 0]
        query_x = content + query_position_x
        query_y = content + query_position_y
        inputs = query_x, query_y, key_x, key_y, memory.features
        projections = zip(
            inputs, self.inputs.weight.chunk(5), self.inputs.bias.chunk(5), strict=True
        )
        query_x, query_y, key_x, key_y, value = [
            split_heads(linear(x, weight, bias), self.heads) for x, weight, bias in projections
        ]
        x_mask = y_mask = None
        if memory.padding is not None:
            is_valid = ~memory.padding.unflatten(1, size)[:, None, None]
            x_mask = is_valid[..., 0, :]
            y_mask = is_valid[..., 0]
        x_weights = compute_attention_weights(query_x, key_x, x_mask)
        y_weights = compute_attention_weights(query_y, key_y, y_mask)
        return x_weights, y_weights, value

    def forward(self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        x_weights, y_weights, value = self._compute_weights_and_value(content, position, memory)
        value = value.unflatten(2, memory.sizes[0]).transpose(
            2, 3
        )  # (batch, heads, x, y, head_dim)
        row_outputs = (self.dropout(x_weights) @ value.flatten(3)).unflatten(3, value.shape[3:])
        y_weights = self.dropout(y_weights).to(row_outputs.dtype)
        return self.output(merge_heads((y_weights[..., None] * row_outputs).sum(3)))

    def explain(self, content: Tensor, position: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        """Return the (batch, heads, queries, tokens) attention probabilities."""
        x_weights, y_weights, _ = self._compute_weights_and_value(content, position, memory)
        return torch.einsum("bhqy,bhqx->bhqyx", y_weights, x_weights).flatten(3)
