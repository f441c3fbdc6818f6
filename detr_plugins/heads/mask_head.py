"""DETR's panoptic head: a small FPN upsamples each query's attention maps into a mask."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.attention import get_attention_mask, split_heads
from ..layers.basic import make_xavier_linear
from ..layers.tokens import Memory
from ..matching.prediction_sets import TensorTransform
from ..ops.indexing import gather_rows


def _build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    return nn.Sequential(conv, nn.GroupNorm(8, out_channels), nn.ReLU())


@MODELS.register_module()
class QueryMaskHead(nn.Module):
    """DETR's panoptic mask head, which predicts a mask at stride 4 from each query's attention maps.

    Args:
        width: The embedding dimension.
        heads: The number of attention maps per query.
        lateral_channels: The numbers of channels of the backbone's feature maps at strides 16, 8
            and 4.
    """

    def __init__(
        self, width: int = 256, heads: int = 8, lateral_channels: Sequence[int] = (1024, 512, 256)
    ) -> None:
        super().__init__()
        self.heads = heads
        self.query = make_xavier_linear(width, width)
        self.key = make_xavier_linear(width, width)
        channels = [width + heads, width + heads, width // 2, width // 4, width // 8, width // 16]
        self.steps = nn.ModuleList(
            _build_conv_block(in_channels, out_channels)
            for in_channels, out_channels in pairwise(channels)
        )
        self.laterals = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(lateral_channels, channels[2:5], strict=True)
        )
        self.output = nn.Conv2d(channels[-1], 1, 3, padding=1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(cast(Tensor, layer.bias))

    def forward(
        self, states: Tensor, memory: Memory, encoder_input: Tensor, laterals: Sequence[Tensor]
    ) -> Tensor:
        """Return (batch, queries, height / 4, width / 4) logits. Queries are independent.

        Args:
            states: The last decoder layer's (batch, queries, embed_dim) output.
            encoder_input: The neck's feature map.
            laterals: The backbone's feature maps at strides 16, 8 and 4.
        """
        batch_size, query_count, _ = states.shape
        query = split_heads(self.query(states), self.heads)
        key = split_heads(self.key(memory.features), self.heads)
        logits = query @ key.transpose(2, 3) * query.shape[-1] ** -0.5
        attention_mask = get_attention_mask(memory)
        if attention_mask is not None:
            logits = logits.masked_fill(~attention_mask, -torch.inf)
        attention = logits.transpose(1, 2).flatten(2).softmax(-1)  # Over heads and pixels jointly.
        attention = attention.view(batch_size * query_count, self.heads, *encoder_input.shape[2:])
        x = encoder_input.repeat_interleave(query_count, 0)
        x = torch.cat([x, attention.to(encoder_input.dtype)], 1)
        x = self.steps[1](self.steps[0](x))
        for step, project, lateral in zip(self.steps[2:], self.laterals, laterals, strict=True):
            x = F.interpolate(x, lateral.shape[2:]).unflatten(0, (batch_size, query_count))
            x = step((x + project(lateral)[:, None]).flatten(0, 1))
        return self.output(x).view(batch_size, query_count, *x.shape[2:])


class AttentionMasks(NamedTuple):
    """The `Masks` of a `QueryMaskHead`."""

    head: nn.Module
    states: Tensor  # (1, batch, queries, embed_dim)
    memory: Memory
    feature_maps: Sequence[Tensor]  # The backbone's, then the encoder's input.

    def map_tensors(self, transform: TensorTransform) -> "AttentionMasks":
        return self._replace(states=transform(self.states))

    def compute_logits(self, queries: Tensor, image: int | None = None) -> Tensor:
        batch_slice = slice(None) if image is None else slice(image, image + 1)
        padding = None if self.memory.padding is None else self.memory.padding[batch_slice]
        memory = self.memory._replace(features=self.memory.features[batch_slice], padding=padding)
        *laterals, _, encoder_input = (level[batch_slice] for level in self.feature_maps)
        states = gather_rows(self.states[-1, batch_slice], torch.atleast_2d(queries))
        logits = self.head(states, memory, encoder_input, laterals[::-1])
        return logits.view(*queries.shape, *logits.shape[2:])
