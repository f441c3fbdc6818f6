"""The inputs and outputs of a transformer's layers: image tokens and queries."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..matching.prediction_sets import QueryLayout
from ..ops.attention import FeatureLevels
from ..ops.precision import upcast_to_fp32


class Memory(NamedTuple):
    """A batch of multi-level feature maps, flattened to one sequence of tokens."""

    features: Tensor  # (batch, tokens, embed_dim)
    position: Tensor  # (batch, tokens, channels): the positional encoding
    padding: Tensor | None  # (batch, tokens), true outside the image; None without padding
    ratios: Tensor  # (batch, levels, 2) valid ratios: the unpadded fraction of width and height
    levels: FeatureLevels
    pixels: Tensor | None = None  # (batch, embed_dim, height, width): high-resolution mask features
    packed_levels: Tensor | None = None  # `pack_levels()`, if the encoder cached it for all layers

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The height and width of each level."""
        return [(height, width) for height, width in self.levels.sizes or ()]

    def scale(self, anchors: Tensor) -> Tensor:
        """Convert (batch, n, 2 or 4) anchors, relative to the unpadded image, to each padded level.

        The result is (batch, n, levels, 2 or 4).
        """
        return anchors[:, :, None] * self.ratios.repeat(1, 1, anchors.shape[-1] // 2)[:, None]

    def compute_token_centers(self) -> Tensor:
        """Return (batch, tokens, 2) x and y, relative to the unpadded image."""
        centers = []
        for level, (height, width) in enumerate(self.sizes):
            y = (arange_like(height, self.ratios) + 0.5) / height
            x = (arange_like(width, self.ratios) + 0.5) / width
            grid = torch.stack([x.expand(height, -1), y[:, None].expand(-1, width)], -1)
            centers.append(grid.flatten(0, 1) / self.ratios[:, None, level])
        return torch.cat(centers, 1)

    def _split_levels(self, tokens: Tensor) -> list[Tensor]:
        # `split` would export as an ONNX sequence.
        bounds = accumulate((height * width for height, width in self.sizes), initial=0)
        return [tokens.narrow(1, start, end - start) for start, end in pairwise(bounds)]

    def maps(self) -> list[Tensor]:
        """Return the feature maps, as (batch, embed_dim, height, width) views of `features`."""
        levels = zip(self._split_levels(self.features), self.sizes, strict=True)
        return [tokens.unflatten(1, size).movedim(3, 1) for tokens, size in levels]

    def pack_levels(self) -> Tensor:
        """Concatenate the feature maps along x, in at least fp32, each with a replicated border."""
        levels = [F.pad(level, (1, 1, 1, 1), "replicate") for level in self.maps()]
        height = levels[0].shape[2]
        levels = [F.pad(level, (0, 0, 0, height - level.shape[2])) for level in levels]
        return upcast_to_fp32(torch.cat(levels, 3))

    def reverse_levels(self) -> "Memory":
        def reverse_tokens(tokens: Tensor) -> Tensor:
            return torch.cat(self._split_levels(tokens)[::-1], 1)

        return self._replace(
            features=reverse_tokens(self.features),
            position=reverse_tokens(self.position),
            padding=None if self.padding is None else reverse_tokens(self.padding),
            ratios=self.ratios.flip(1),
            packed_levels=None,
            levels=FeatureLevels.from_sizes(self.sizes[::-1], self.features.device),
        )


class Queries(NamedTuple):
    """The input or output of a decoder layer. Anchors are relative to the unpadded image."""

    content: Tensor  # (batch, queries, embed_dim)
    position: Tensor | None = None  # (batch, queries, embed_dim), unless computed from the anchors
    anchors: Tensor | None = None  # (batch, queries, 2 or 4): reference points or cxcywh boxes
    head_state: tuple[Tensor, ...] = ()  # What a head passes from one layer to the next.
    layout: QueryLayout = QueryLayout()


def arange_like(end: int, like: Tensor) -> Tensor:
    """Return `torch.arange(end)` with the dtype and device of `like`."""
    return torch.arange(end, dtype=like.dtype, device=like.device)


def make_padding_mask(size: tuple[int, int], valid_sizes: Tensor) -> Tensor:
    """Return a (batch, *size) mask that is true outside the (batch, 2) valid heights and widths."""
    is_padded_row = arange_like(size[0], valid_sizes)[:, None] >= valid_sizes[:, 0, None, None]
    is_padded_column = arange_like(size[1], valid_sizes) >= valid_sizes[:, 1, None, None]
    return is_padded_row | is_padded_column


def as_tokens(feature_maps: Sequence[Tensor]) -> Tensor:
    """Flatten (batch, embed_dim, height, width) feature maps to (batch, tokens, embed_dim)."""
    return torch.cat([level.flatten(2).transpose(1, 2) for level in feature_maps], 1)
