"""Matching schemes, which turn the assigner's matches into the pairs that loss terms read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.boxes import compute_iou
from ..ops.indexing import gather_rows
from .prediction_sets import PredictionSet
from .targets import Targets


class Pairs(NamedTuple):
    """A prediction set, with the query that each target was matched to.

    Users' loss terms read its fields and methods, as the built-in terms do.
    """

    predictions: PredictionSet
    targets: Targets
    matched: Tensor  # (layers, batch, slots), false for empty slots
    queries: Tensor  # (layers, batch, slots) query indices, arbitrary for empty slots
    counted: Tensor  # (batch, queries), true for queries that get a classification loss
    normaliser: Tensor  # The loss normalizer: the number of targets.
    positive_fraction: Tensor | None = None  # Of the matching queries. `LayerUnion` sets it.

    @classmethod
    def from_matches(
        cls, predictions: PredictionSet, targets: Targets, matches: Tensor, normalizer: Tensor
    ) -> "Pairs":
        """Pair by (layers · groups, batch, slots) `matches`: a query index within a group, or -1."""
        targets = predictions.adapt_targets(targets)
        class_loss_mask = torch.ones_like(predictions.logits[0, :, :, 0], dtype=torch.bool)
        group_count = predictions.groups
        if group_count == 1:
            query_indices = matches.clamp(min=0)
        else:  # Each group gets its own copy of the targets.
            batch_size, slot_count = targets.labels.shape
            slots = torch.arange(group_count * slot_count, device=matches.device)
            targets = targets.gather_slots((slots % slot_count).expand(batch_size, -1))
            normalizer = group_count * normalizer
            matches = matches.unflatten(0, (-1, group_count)).transpose(1, 2).flatten(2)
            group_offsets = slots // slot_count * (class_loss_mask.shape[1] // group_count)
            query_indices = matches.clamp(min=0) + group_offsets
        return cls(predictions, targets, matches >= 0, query_indices, class_loss_mask, normalizer)

    @classmethod
    def from_query_targets(
        cls,
        predictions: PredictionSet,
        targets: Targets,
        class_loss_mask: Tensor,
        normalizer: Tensor,
    ) -> "Pairs":
        """Pair query i with slot i of `targets`, in every layer."""
        shape = predictions.logits.shape[:3]
        query_indices = torch.arange(shape[2], device=class_loss_mask.device).expand(shape)
        is_matched = targets.valid.expand(shape)
        return cls(predictions, targets, is_matched, query_indices, class_loss_mask, normalizer)

    @property
    def boxes(self) -> Tensor:
        """The (layers, batch, slots, 4) box that was predicted for each target."""
        return gather_rows(self.predictions.boxes, self.queries)

    @property
    def overlaps(self) -> Tensor:
        """The (layers, batch, slots) IoU of `boxes` with their targets, without a gradient."""
        return compute_iou(self.boxes.detach(), self.targets.boxes, generalized=False)

    def at_labels(self, scores: Tensor) -> Tensor:
        """Gather each target's query and class from (layers, batch, queries, logits) `scores`."""
        return scores.flatten(2).gather(2, self.queries * scores.shape[3] + self.targets.labels)

    def over_targets(self, values: Tensor) -> Tensor:
        """Sum (layers, batch, slots) `values` over each layer's matched targets."""
        return (values * self.matched).sum((1, 2))

    def over_queries(self, values: Tensor) -> Tensor:
        """Sum (layers, batch, queries) `values` over each layer's `counted` queries."""
        return (values * self.counted).sum((1, 2))


class MatchingScheme(Protocol):
    def count_pairs(self, targets: Targets, matches: Tensor) -> Tensor:
        """Return the number of pairs in a layer, by which its losses are divided."""

    def make_pairs(
        self, sets: Sequence[PredictionSet], targets: Targets, matches: Tensor, normalizers: Tensor
    ) -> Iterator[Pairs]:
        """Yield each set's pairs. Matching sets use the first normalizer, denoising sets the last."""


class OneToOne:
    """Each layer, and each group in it, keeps its own matches."""

    def count_pairs(self, targets: Targets, matches: Tensor) -> Tensor:
        return targets.valid.sum()

    def make_pairs(
        self, sets: Sequence[PredictionSet], targets: Targets, matches: Tensor, normalizers: Tensor
    ) -> Iterator[Pairs]:
        for predictions in sets:
            denoising_targets = predictions.denoising_targets
            if denoising_targets is not None:
                yield Pairs.from_query_targets(predictions, *denoising_targets, normalizers[-1])
            else:
                assignment_count = len(predictions.logits) * predictions.groups
                set_matches = matches[:assignment_count]
                yield Pairs.from_matches(predictions, targets, set_matches, normalizers[0])
                matches = matches[assignment_count:]


class LayerUnion:
    """D-FINE's scheme: a query gets the target that all sets and layers most often match it to."""

    def count_pairs(self, targets: Targets, matches: Tensor) -> Tensor:
        """Count each image's distinct matched queries, without synchronizing with the host."""
        image_matches = F.pad(matches.transpose(0, 1).flatten(1), (1, 0), value=-1)
        return (image_matches.sort().values.diff() > 0).sum()

    def make_pairs(
        self, sets: Sequence[PredictionSet], targets: Targets, matches: Tensor, normalizers: Tensor
    ) -> Iterator[Pairs]:
        if sets[0].groups > 1:
            raise ValueError(f"pooled_terms need one query group, not groups={sets[0].groups}.")
        slot_matches = matches.permute(1, 2, 0)
        match_counts = matches.new_zeros(*matches.shape[1:], sets[0].logits.shape[2])
        match_counts.scatter_add_(2, slot_matches.clamp(min=0), (slot_matches >= 0).long())
        max_counts, slots = match_counts.max(1)
        union_targets = targets.gather_slots(slots)._replace(valid=max_counts > 0)
        all_queries = max_counts >= 0
        positive_fraction = union_targets.valid.to(normalizers.dtype).mean()
        for predictions in sets:
            denoising_targets = predictions.denoising_targets
            if denoising_targets is not None:
                pairs = Pairs.from_query_targets(predictions, *denoising_targets, normalizers[-1])
            else:
                pairs = Pairs.from_query_targets(
                    predictions, union_targets, all_queries, normalizers[0]
                )
            yield pairs._replace(positive_fraction=positive_fraction)
