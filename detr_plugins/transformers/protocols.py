"""The interfaces of a transformer's components. Each is an `nn.Module`, registered in `MODELS`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..heads.box_head import BoxClassHead
from ..layers.deformable_attention import Samples
from ..layers.tokens import Memory, Queries
from ..matching.prediction_sets import PredictionSet


class QuerySource(Protocol):
    """Built with `width` and `count`. It may also implement `DeclaredQueries`."""

    def __call__(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, PredictionSet | None]:
        """Return the queries, and the proposals if it scored the encoder's tokens."""


@runtime_checkable
class DeclaredQueries(Protocol):
    """What loading another model's weights needs to know about a query source."""

    anchor_width: ClassVar[int]  # Coordinates per anchor: 0 for none, 2 for points, 4 for boxes.
    # Parameters whose lengths multiply to the number of queries. The first is resized to change it.
    query_tables: ClassVar[tuple[str, ...]]


@runtime_checkable
class Proposing(Protocol):
    """A query source, or a submodule of one, that scores tokens with its own copy of the head."""

    class_agnostic: bool  # If true, logit 0 of that copy is the objectness.


@runtime_checkable
class HasClassTables(Protocol):
    """A module that names those of its parameters whose first axis is the head's class logits."""

    @property
    def class_tables(self) -> Sequence[str]: ...


@runtime_checkable
class Compilable(Protocol):
    """A module with methods that the tuned step may compile. They take no keyword arguments."""

    compiled_methods: ClassVar[tuple[str, ...]]


@runtime_checkable
class HasBackend(Protocol):
    """A module that calls `ops.deformable_attention`."""

    backend: str  # The execution plan and the ONNX export resolve 'auto'.


@runtime_checkable
class Explaining(Protocol):
    """A cross-attention that `explain` can visualize."""

    def explain(self, *inputs: Any) -> Samples | Tensor:
        """Return the sampling points, or the (batch, heads, queries, tokens) attention weights."""


class Positions(Protocol):
    """A positional encoding, built with `width`. `SinePositions` documents the methods."""

    def of_cells(self, size: tuple[int, int], extent: Tensor, dtype: torch.dtype) -> Tensor: ...

    def for_encoder(self, memory: Memory) -> Tensor: ...

    def for_decoder(
        self, queries: Queries, memory: Memory, depth: int
    ) -> tuple[Tensor, Tensor]: ...


class Encoder(Protocol):
    """Built with `width`."""

    def __call__(self, memory: Memory, positions: Positions) -> Memory: ...


class PixelDecoder(Protocol):
    """Built with `width`."""

    def __call__(self, memory: Memory, laterals: Sequence[Tensor]) -> Memory:
        """Return `memory` with its `pixels` set. `laterals` are the backbone's finer feature maps."""


class Refinement(Protocol):
    def __call__(self, queries: Queries, head: BoxClassHead, depth: int) -> Tensor | Queries:
        """Return the anchors for the layer after `depth`, or its `Queries` to pass on more."""
