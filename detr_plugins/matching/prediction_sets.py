"""Sets of predictions that are matched and scored together."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..ops.indexing import gather_rows
from ..ops.precision import upcast_to_fp32
from .targets import Targets

MAIN_SET = "decoder"
type TensorTransform = Callable[[Tensor], Tensor]  # Applied to (layers, batch, queries, ...).


class DenoisingTargets(NamedTuple):
    """The targets of queries that were generated from targets, and so need no matching."""

    targets: Targets  # One slot per query. `valid` marks the positive queries.
    class_loss_mask: Tensor  # (batch, queries), true for queries that get a classification loss


class Masks(Protocol):
    """A set's predicted masks. They are computed lazily, for the requested queries only."""

    def map_tensors(self, transform: TensorTransform) -> "Masks": ...

    def compute_logits(self, queries: Tensor, image: int | None = None) -> Tensor:
        """Return the last layer's (..., height, width) mask logits.

        `queries` holds (batch, n) query indices, or (n,) for the image with the index `image`.
        """


class DotProductMasks(NamedTuple):
    """Masks that are dot products of a query's embedding and per-pixel features."""

    embeddings: Tensor  # (layers, batch, queries, embed_dim)
    pixels: tuple[Tensor, ...]  # (batch, embed_dim, height, width): one in all, or one per layer
    biases: Tensor | None = None  # (layers, batch, queries, 1), added to the products

    def map_tensors(self, transform: TensorTransform) -> "DotProductMasks":
        biases = None if self.biases is None else transform(self.biases)
        return DotProductMasks(transform(self.embeddings), self.pixels, biases)

    def compute_logits(self, queries: Tensor, image: int | None = None) -> Tensor:
        batch_index = slice(None) if image is None else image
        queries = queries.to(self.embeddings.device)
        selected = self.map_tensors(lambda tensor: gather_rows(tensor[-1, batch_index], queries))
        logits = compute_mask_logits(selected.embeddings, self.pixels[-1][batch_index])
        return logits if selected.biases is None else logits + selected.biases[..., None]

    def compute_layer_logits(self) -> list[Tensor]:
        """Return each layer's (batch, queries, height, width) mask logits.

        Layers that share pixel features share one matrix product, and so one in the backward pass.
        """
        layer_logits: list[Tensor] = []
        embedding_chunks = self.embeddings.chunk(len(self.pixels))
        for embeddings, pixels in zip(embedding_chunks, self.pixels, strict=True):
            logits = compute_mask_logits(embeddings.transpose(0, 1).flatten(1, 2), pixels)
            layer_logits += logits.unflatten(1, (len(embeddings), -1)).unbind(1)
        if self.biases is None:
            return layer_logits
        return [
            logits + bias[..., None] for logits, bias in zip(layer_logits, self.biases, strict=True)
        ]


class PredictionSet(NamedTuple):
    """The predictions of the decoder's layers, the encoder's proposals or the denoising queries.

    A single layer may omit the first axis.
    """

    logits: Tensor  # (layers, batch, queries, logits)
    boxes: Tensor  # (layers, batch, queries, 4): cxcywh, relative to the unpadded image
    class_agnostic: bool = False  # If true, logit 0 is the objectness.
    # Further predictions for a head's own loss terms, each (layers, batch, queries, ...).
    extras: Mapping[str, Tensor] = MappingProxyType({})
    denoising_targets: DenoisingTargets | None = None
    masks: Masks | None = None
    groups: int = 1  # Equal, consecutive query groups. Each is matched with all the targets.

    def map_tensors(self, transform: TensorTransform) -> "PredictionSet":
        return self._replace(
            logits=transform(self.logits),
            boxes=transform(self.boxes),
            extras={name: transform(tensor) for name, tensor in self.extras.items()},
            masks=self.masks and self.masks.map_tensors(transform),
        )

    def ensure_layer_axis(self) -> "PredictionSet":
        return self if self.logits.ndim == 4 else self.map_tensors(lambda tensor: tensor[None])

    def prepare_for_loss(self) -> "PredictionSet":
        """Return this set with a layer axis, in at least fp32."""
        return self.ensure_layer_axis().map_tensors(upcast_to_fp32)

    def adapt_targets(self, targets: Targets) -> Targets:
        """Return the batch's `targets`, with every label 0 if this set is class-agnostic."""
        if self.class_agnostic:
            return targets._replace(labels=torch.zeros_like(targets.labels))
        return targets


class QueryLayout(NamedTuple):
    """The order of the queries: first the denoising queries, then each group of matching queries."""

    denoising_count: int = 0
    groups: int = 1
    attention_mask: Tensor | None = None  # For self-attention. None: within each group.
    denoising_targets: DenoisingTargets | None = None

    def split(
        self, decoder_sets: Mapping[str, PredictionSet], proposals: PredictionSet | None
    ) -> dict[str, PredictionSet]:
        """Split a head's sets into matching sets, followed by `proposals`, and denoising sets."""
        matching_sets = dict(decoder_sets)
        denoising_sets = {}
        if self.denoising_targets:
            count = self.denoising_count
            for name, predictions in decoder_sets.items():
                matching_sets[name] = predictions.map_tensors(lambda tensor: tensor[:, :, count:])
                denoising_set = predictions.map_tensors(lambda tensor: tensor[:, :, :count])
                denoising_name = "denoising" if name == MAIN_SET else f"{name}_denoising"
                denoising_sets[denoising_name] = denoising_set._replace(
                    denoising_targets=self.denoising_targets
                )
        if proposals:
            matching_sets["encoder"] = proposals
        grouped_sets = {
            name: predictions._replace(groups=self.groups)
            for name, predictions in matching_sets.items()
        }
        return grouped_sets | denoising_sets


def stack_layers(layers: Sequence[PredictionSet]) -> PredictionSet:
    """Stack single-layer sets, which must have no masks, along a new layer axis."""
    return layers[0]._replace(
        logits=torch.stack([layer.logits for layer in layers]),
        boxes=torch.stack([layer.boxes for layer in layers]),
        extras={
            name: torch.stack([layer.extras[name] for layer in layers]) for name in layers[0].extras
        },
    )


def compute_mask_logits(embeddings: Tensor, pixels: Tensor) -> Tensor:
    """Multiply (batch, n, embed_dim) by (batch, embed_dim, ...), in the dtype of `pixels`.

    The result is (batch, n, ...). All three may omit the batch axis.
    """
    spatial_axis = embeddings.ndim - 1
    logits = embeddings.to(pixels.dtype) @ pixels.flatten(spatial_axis)
    return logits.unflatten(spatial_axis, pixels.shape[spatial_axis:])
