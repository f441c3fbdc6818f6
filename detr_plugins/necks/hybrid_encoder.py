"""RT-DETR's and D-FINE's encoder. It changes the number of channels, so it serves as the neck."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.attention import QuerySelfAttention
from ..layers.basic import FeedForward, init_xavier, resize_feature_map
from ..layers.conv_blocks import ConvNorm, CSPRepLayer, RepNCSPELAN4
from ..layers.tokens import arange_like
from ..ops.precision import upcast_to_fp32
from ..transformers.layers import Residual


class FeatureMapAttention(nn.Module):
    """A DETR encoder layer on one feature map, with RT-DETR's positional encoding."""

    compiled_methods = ("forward",)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        feed_forward: FeedForward,
        temperature: float,
        by_rows: bool,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.by_rows = by_rows
        attention = QuerySelfAttention(embed_dim, num_heads, dropout=0.0, xavier=False)
        self.attention = Residual(attention, embed_dim, dropout=0.0)
        self.feed_forward = Residual(feed_forward, embed_dim, dropout=0.0)

    def _encode_positions(self, feature_map: Tensor) -> Tensor:
        """Encode the quotient and the remainder of each token index, as (tokens, embed_dim)."""
        _, embed_dim, height, width = feature_map.shape
        divisor = width if self.by_rows else height
        channel_indices = arange_like(embed_dim // 4, upcast_to_fp32(feature_map.new_empty(0)))
        frequencies = self.temperature ** (channel_indices * (-4 / embed_dim))
        token_indices = torch.arange(height * width, device=feature_map.device)[:, None]
        quotients = token_indices // divisor
        y_angles = quotients * frequencies
        x_angles = (token_indices - quotients * divisor) * frequencies
        encoding = torch.cat([y_angles.sin(), y_angles.cos(), x_angles.sin(), x_angles.cos()], 1)
        return encoding.to(feature_map.dtype)

    def forward(self, feature_map: Tensor) -> Tensor:
        tokens = feature_map.flatten(2).mT
        tokens = self.attention(tokens, self._encode_positions(feature_map), None)
        return self.feed_forward(tokens).unflatten(1, feature_map.shape[2:]).movedim(3, 1)


def _build_strided_downsampler(channels: int, activation: str) -> nn.Module:
    return ConvNorm(channels, channels, 3, activation, stride=2)


def _build_separable_downsampler(channels: int, activation: str) -> nn.Module:
    depthwise = ConvNorm(channels, channels, 3, stride=2, groups=channels)
    return nn.Sequential(ConvNorm(channels, channels), depthwise)


class _Architecture(NamedTuple):
    fusion_block_type: type[CSPRepLayer | RepNCSPELAN4]
    build_downsampler: Callable[[int, str], nn.Module]
    activates_laterals: bool
    always_projects_outputs: bool  # Even if that leaves the number of channels unchanged.


_ARCHITECTURES = {
    "rtdetr": _Architecture(
        CSPRepLayer,
        _build_strided_downsampler,
        activates_laterals=True,
        always_projects_outputs=True,
    ),
    "dfine": _Architecture(
        RepNCSPELAN4,
        _build_separable_downsampler,
        activates_laterals=False,
        always_projects_outputs=False,
    ),
}


@MODELS.register_module()
class HybridEncoder(nn.Module):
    """Self-attention within the coarsest feature map, then top-down and bottom-up convolutional fusion.

    Args:
        in_channels: The number of channels of each input feature map, finest first.
        out_channels: The number of output channels: the decoder's embedding dimension.
        width: The number of channels inside this encoder.
        hidden: The hidden dimension of the attention layers' feed-forward networks.
        block_width: The number of hidden channels in each fusion block.
        depth: The number of RepVGG blocks in each CSP layer of a fusion block.
        style: The architecture of the fusion and downsampling blocks: 'rtdetr' or 'dfine'.
        heads: The number of attention heads.
        layers: The number of attention layers on each attended level.
        attended: The indices of the levels that get attention.
        num_outs: The number of output feature maps. Strided convolutions of the last level give
            those beyond the inputs' number.
        activation: The activation of the convolutions.
        attention_activation: The activation of the attention layers' feed-forward networks.
        temperature: The base of the wavelengths in the sine encoding.
        by_rows: Encode each token's row and column, as the authors, transformers and the built-in
            configs do. False divides the token index by the height, which differs on non-square
            feature maps. It is the default because checkpoints up to release 0.3.0 omit this argument.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int = 256,
        width: int = 256,
        hidden: int = 1024,
        block_width: int = 256,
        depth: int = 3,
        style: str = "rtdetr",
        heads: int = 8,
        layers: int = 1,
        attended: Sequence[int] = (-1,),
        num_outs: int | None = None,
        activation: str = "silu",
        attention_activation: str = "gelu",
        temperature: float = 10000,
        by_rows: bool = False,
    ) -> None:
        super().__init__()
        if style not in _ARCHITECTURES:
            raise ValueError(f"style must be 'rtdetr' or 'dfine', not {style!r}.")
        architecture = _ARCHITECTURES[style]
        level_count = len(in_channels)
        fusion_count = level_count - 1
        self.attended = attended

        def build_attention_layer() -> nn.Module:
            feed_forward = FeedForward(width, hidden, attention_activation)
            return FeatureMapAttention(width, heads, feed_forward, temperature, by_rows)

        def build_fusion_block() -> nn.Module:
            return architecture.fusion_block_type(2 * width, block_width, width, depth, activation)

        self.inputs = nn.ModuleList(ConvNorm(channels, width) for channels in in_channels)
        self.attention = nn.ModuleList(
            nn.Sequential(*(build_attention_layer() for _ in range(layers))) for _ in attended
        )
        lateral_activation = activation if architecture.activates_laterals else None
        self.laterals = nn.ModuleList(
            ConvNorm(width, width, 1, lateral_activation) for _ in range(fusion_count)
        )
        self.top_down = nn.ModuleList(build_fusion_block() for _ in range(fusion_count))
        self.halvings = nn.ModuleList(
            architecture.build_downsampler(width, activation) for _ in range(fusion_count)
        )
        self.bottom_up = nn.ModuleList(build_fusion_block() for _ in range(fusion_count))
        projects_outputs = width != out_channels or architecture.always_projects_outputs
        self.outputs = nn.ModuleList(
            ConvNorm(width, out_channels) if projects_outputs else nn.Identity()
            for _ in in_channels
        )
        extra_level_count = (num_outs or level_count) - level_count
        self.outputs.extend(
            ConvNorm(width, out_channels, 3, stride=2) for _ in range(extra_level_count)
        )
        init_xavier(self.outputs)

    def set_position_numbering(self, by_rows: bool) -> None:
        for module in self.modules():
            if isinstance(module, FeatureMapAttention):
                module.by_rows = by_rows

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = [project(level) for project, level in zip(self.inputs, feature_maps, strict=True)]
        for index, attention in zip(self.attended, self.attention, strict=True):
            levels[index] = attention(levels[index])
        for step, (lateral, fuse) in enumerate(zip(self.laterals, self.top_down, strict=True)):
            coarse_index = -1 - step
            fine_index = coarse_index - 1
            levels[coarse_index] = lateral(levels[coarse_index])
            upsampled = resize_feature_map(levels[coarse_index], levels[fine_index].shape[2:])
            levels[fine_index] = fuse(torch.cat([upsampled, levels[fine_index]], 1))
        for index, (downsample, fuse) in enumerate(zip(self.halvings, self.bottom_up, strict=True)):
            levels[index + 1] = fuse(torch.cat([downsample(levels[index]), levels[index + 1]], 1))
        last_index = len(levels) - 1
        return tuple(
            project(levels[min(index, last_index)]) for index, project in enumerate(self.outputs)
        )
