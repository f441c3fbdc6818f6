"""Each paper's positional encodings of feature maps and queries."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from .basic import MLP, Float32Linear, init_xavier
from .tokens import Memory, Queries, arange_like


def encode_sine(values: Tensor, dim: int, temperature: float = 10000) -> Tensor:
    """Encode (...) as (..., dim): the sine and cosine of 2π · value, at decreasing frequencies."""
    frequencies = 2 * math.pi * temperature ** (arange_like(dim // 2, values) * (-2 / dim))
    angles = values[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def encode_anchors(anchors: Tensor, dim: int) -> Tensor:
    """Concatenate the `dim`-channel sine encodings of y, x and, for boxes, width and height."""
    y_first = torch.cat([anchors[..., :2].flip(-1), anchors[..., 2:]], -1)
    return encode_sine(y_first, dim).flatten(-2)


def _compute_axis_coordinates(
    size: tuple[int, int], valid_size: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Return, for y and then x, the 1-based coordinates and the (batch, 1) unpadded length.

    Coordinates in the padding are clamped to that length.
    """
    valid_lengths = valid_size[:, :1], valid_size[:, 1:]
    return [
        ((arange_like(length, valid_size) + 1).minimum(valid_length), valid_length)
        for length, valid_length in zip(size, valid_lengths, strict=True)
    ]


def _expand_to_grid(y_encoding: Tensor, x_encoding: Tensor) -> tuple[Tensor, Tensor]:
    """Expand (batch, height, dim) and (batch, width, dim) to (batch, height, width, dim)."""
    shape = -1, y_encoding.shape[1], x_encoding.shape[1], -1
    return y_encoding[:, :, None].expand(shape), x_encoding[:, None].expand(shape)


@MODELS.register_module()
class SinePositions(nn.Module):
    """DETR's sine encoding of feature maps. Queries supply their own learned positions.

    Other papers override `of_cells`, `for_encoder` or `for_decoder`.

    Args:
        width: The embedding dimension.
        temperature: The base of the geometric sequence of wavelengths.
        offset: Added to the 1-based coordinates before they are normalized. -0.5 gives pixel centers.
    """

    def __init__(self, width: int, temperature: float = 10000, offset: float = 0.0) -> None:
        super().__init__()
        self.width = width
        self.temperature = temperature
        self.offset = offset

    def of_cells(self, size: tuple[int, int], extent: Tensor, dtype: torch.dtype) -> Tensor:
        """Encode every position of a feature map, as (batch, height, width, channels).

        Args:
            size: The feature map's height and width.
            extent: The (batch, 2) height and width of its unpadded region in each image.
            dtype: The dtype of the result.
        """
        y, x = (
            encode_sine(
                (coordinates + self.offset) / (length + 1e-6), self.width // 2, self.temperature
            )
            for coordinates, length in _compute_axis_coordinates(size, extent)
        )
        return torch.cat(_expand_to_grid(y.to(dtype), x.to(dtype)), -1)

    def for_encoder(self, memory: Memory) -> Tensor:
        """Return the positional encoding for the encoder layer whose input is `memory`."""
        return memory.position

    def for_decoder(self, queries: Queries, memory: Memory, depth: int) -> tuple[Tensor, Tensor]:
        """Return the query positions for self-attention and cross-attention in layer `depth`."""
        assert queries.position is not None, "queries.position is None: encode the anchors instead."
        return queries.position, queries.position


@MODELS.register_module()
class LearnedPositions(SinePositions):
    """DETR's learned encoding: an embedding for each row and each column of a feature map.

    Args:
        width: The embedding dimension.
        cells: The number of embeddings per axis. They are interpolated for larger feature maps.
    """

    def __init__(self, width: int, cells: int = 50) -> None:
        super().__init__(width)
        self.rows = nn.Parameter(torch.rand(cells, width // 2))
        self.columns = nn.Parameter(torch.rand(cells, width // 2))

    def of_cells(self, size: tuple[int, int], extent: Tensor, dtype: torch.dtype) -> Tensor:
        def encode_axis(embeddings: Tensor, length: int) -> Tensor:
            if length > len(embeddings):
                embeddings = F.interpolate(embeddings.T[None], length, mode="linear")[0].T
            return embeddings[:length].to(dtype).expand(extent.shape[0], -1, -1)

        y, x = _expand_to_grid(encode_axis(self.rows, size[0]), encode_axis(self.columns, size[1]))
        return torch.cat([x, y], -1)


@MODELS.register_module()
class AxisPositions(SinePositions):
    """Anchor DETR's encoding: feature maps and anchor points share a 1-D encoding of each axis.

    Args:
        width: The embedding dimension.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.axis = MLP([width] * 3)
        self.point = MLP([width] * 3)

    def of_cells(self, size: tuple[int, int], extent: Tensor, dtype: torch.dtype) -> Tensor:
        y, x = (
            self.axis(encode_sine((coordinates - 0.5) / length, self.width)).to(dtype)
            for coordinates, length in _compute_axis_coordinates(size, extent)
        )
        y, x = _expand_to_grid(y, x)
        return torch.cat([x, y], -1)

    def for_decoder(self, queries: Queries, memory: Memory, depth: int) -> tuple[Tensor, Tensor]:
        assert queries.anchors is not None
        points = queries.anchors[..., :2]
        axis_encodings = self.axis(encode_sine(points, self.width)).flatten(-2)
        return self.point(encode_anchors(points, self.width // 2)), axis_encodings


@MODELS.register_module()
class BoxPositions(SinePositions):
    """DINO's encoding: each decoder layer computes a query's position from its anchor box.

    Args:
        width: The embedding dimension.
        temperature: The base of the wavelengths in the feature maps' sine encoding.
        offset: Added to the feature maps' 1-based coordinates before they are normalized.
    """

    compiled_methods = ("for_decoder",)

    def __init__(self, width: int, temperature: float = 20, offset: float = 0.0) -> None:
        super().__init__(width, temperature, offset)
        self.box = MLP([2 * width, width, width])
        init_xavier(self)

    def for_decoder(self, queries: Queries, memory: Memory, depth: int) -> tuple[Tensor, Tensor]:
        assert queries.anchors is not None
        first_level_anchors = memory.scale(queries.anchors)[:, :, 0]
        position = self.box(encode_anchors(first_level_anchors, self.width // 2))
        return position, position


@MODELS.register_module()
class ModulatedPositions(SinePositions):
    """DAB-DETR's encoding of anchor boxes, scaled by the content and modulated by the box size.

    Args:
        width: The embedding dimension.
        temperature: The base of the wavelengths in the feature maps' sine encoding.
        offset: Added to the feature maps' 1-based coordinates before they are normalized.
    """

    def __init__(self, width: int, temperature: float = 20, offset: float = 0.0) -> None:
        super().__init__(width, temperature, offset)
        self.box = MLP([2 * width, width, width])
        self.cell_scale = MLP([width] * 3)
        self.query_scale = MLP([width] * 3)
        self.reference_size = MLP([width, width, 2])
        init_xavier(self)

    def for_encoder(self, memory: Memory) -> Tensor:
        return memory.position * self.cell_scale(memory.features)

    def for_decoder(self, queries: Queries, memory: Memory, depth: int) -> tuple[Tensor, Tensor]:
        assert queries.anchors is not None
        box_encoding = encode_anchors(queries.anchors, self.width // 2)
        position = self.box(box_encoding)
        modulation = self.reference_size(queries.content).sigmoid() / queries.anchors[..., 2:]
        center_encoding = box_encoding[..., : self.width].unflatten(-1, (2, -1))
        center_encoding = (center_encoding * modulation.flip(-1)[..., None]).flatten(-2)
        if depth > 0:
            center_encoding = center_encoding * self.query_scale(queries.content)
        return position, torch.cat([position.to(center_encoding.dtype), center_encoding], -1)


@MODELS.register_module()
class NoCellPositions(SinePositions):
    """RF-DETR's encoding: feature maps have none, and queries supply their own positions."""

    def of_cells(self, size: tuple[int, int], extent: Tensor, dtype: torch.dtype) -> Tensor:
        return extent.new_zeros(extent.shape[0], *size, 0, dtype=dtype)


@MODELS.register_module()
class NoPositions(NoCellPositions):
    """No positional encoding, for Dynamic DETR's convolutions and RoI pooling."""

    def for_decoder(self, queries: Queries, memory: Memory, depth: int) -> tuple[Tensor, Tensor]:
        zero = queries.content.new_zeros(())
        return zero, zero


@MODELS.register_module()
class RawBoxPositions(NoPositions):
    """RT-DETR's encoding: a query's position is an MLP of its box coordinates.

    Args:
        width: The embedding dimension.
        limit: Clamp the result to ±`limit`, as D-FINE does.
        activation: The MLP's activation: 'relu' or 'silu'.
        hidden: The MLP's hidden dimensions. The default is one layer of 2 · `width`.
    """

    compiled_methods = ("for_decoder",)

    def __init__(
        self,
        width: int,
        limit: float | None = None,
        activation: str = "relu",
        hidden: Sequence[int] = (),
    ) -> None:
        super().__init__(width)
        dims = [4, *(hidden or [2 * width]), width]
        self.box = MLP(dims, first_layer_type=Float32Linear, activation=activation)
        self.limit = limit
        init_xavier(self)

    def for_decoder(self, queries: Queries, memory: Memory, depth: int) -> tuple[Tensor, Tensor]:
        position = self.box(queries.anchors)
        if self.limit is not None:
            position = position.clamp(-self.limit, self.limit)
        return position, position
