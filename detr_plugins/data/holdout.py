"""Holding out validation images from labels that have no validation split.

Near-duplicates stay on one side, and labels that a model wrote stay in training.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from ..errors import format_count
from ..structures.annotations import Annotations
from ..structures.holdout import compute_sort_key, get_validation_count, select_validation_images
from .discovery.prelabel_record import find_unchanged_prelabels
from .near_duplicates.search import (
    Groups,
    SearchImage,
    group_near_duplicates,
    load_search_images,
    match_near_duplicates,
)


class TrainingSource(NamedTuple):
    """The training labels of one format in one directory."""

    annotations: Annotations
    is_read: np.ndarray  # For each image: False if an earlier directory has it too.
    holds_out: bool  # False if its directory has a validation split.


@dataclass(frozen=True)
class Holdout:
    """Boolean masks over the images of one source. An image may be in neither split."""

    is_training: np.ndarray
    is_validation: np.ndarray
    is_prelabel: np.ndarray
    group_sizes: Sequence[int] = ()  # Of the groups of two or more near-duplicates.
    is_by_name: bool = False  # Whether it is the split of a release up to 0.3.0.

    def restore_for_weights(self, annotations: Annotations, trained_on: Collection[str]) -> Self:
        """Return the split by file name, if the weights were trained on it and not on this one."""
        is_trained = np.array([image.content_hash in trained_on for image in annotations.images])
        if not is_trained[self.is_validation].any():
            return self
        is_validation = select_validation_images(annotations) & ~self.is_prelabel
        if not is_trained[~is_validation].all() or is_trained[is_validation].all():
            return self
        return replace(
            self, is_training=~is_validation, is_validation=is_validation, is_by_name=True
        )

    def format_notes(self) -> list[str]:
        notes = []
        if self.is_by_name:
            notes.append("held out by file name alone, as in the run that trained the weights")
        elif self.group_sizes:
            groups = format_count(len(self.group_sizes), "group")
            notes.append(f"{sum(self.group_sizes)} images form {groups} of near-duplicates")
        if unused_count := int((~self.is_training & ~self.is_validation).sum()):
            images = format_count(unused_count, "held-out image")
            notes.append(f"{images} left out, because training has near-duplicates")
        if prelabel_count := int(self.is_prelabel.sum()):
            images = format_count(prelabel_count, "image")
            notes.append(f"{images} with unchanged pre-labels, which are never held out")
        return notes


def _mask_near_duplicates(
    images: Sequence[SearchImage], is_query: np.ndarray, references: Sequence[SearchImage]
) -> np.ndarray:
    """Return the images in the mask `is_query` that have a near-duplicate in `references`."""
    matches = match_near_duplicates(list(compress(images, is_query)), references)
    is_matched = np.zeros(len(images), bool)
    is_matched[np.flatnonzero(is_query)[list(matches)]] = True
    return is_matched


def _order_along_chain(groups: Groups, member: int) -> list[int]:
    """Return the group of `member` in breadth-first order from one of its ends."""
    neighbors = defaultdict(list)
    for first, second in groups.edges:
        neighbors[first].append(second)
        neighbors[second].append(first)

    def traverse_from(start: int) -> list[int]:
        order = [start]
        visited = {start}
        for index in order:
            order += (neighbor for neighbor in neighbors[index] if neighbor not in visited)
            visited.update(neighbors[index])
        return order

    return traverse_from(traverse_from(member)[-1])


def _cut_chain(
    images: Sequence[SearchImage], chain: list[int], is_eligible: np.ndarray, count: int
) -> list[int]:
    """Return about `count` eligible images from the start of `chain`.

    Those next to the cut are later left out. If that leaves too few, twice as many are returned.
    """
    candidates = [index for index in chain if is_eligible[index]]
    for cut in (candidates[:count], candidates[: 2 * count]):
        other_images = [images[index] for index in sorted(set(chain) - set(cut))]
        matches = match_near_duplicates([images[index] for index in cut], other_images)
        if len(cut) - len(matches) >= count / 2:
            return cut
    return candidates[:count]


def _list_members(images: Sequence[SearchImage], groups: Groups) -> list[list[int]]:
    """Return each group's indices. The file names give the groups a pseudorandom order."""
    members = defaultdict(list)
    for index in sorted(range(len(images)), key=lambda index: images[index].record.file_name):
        members[groups.labels[index]].append(index)
    return sorted(members.values(), key=lambda group: compute_sort_key(images[group[0]].record))


def _select_groups(
    images: Sequence[SearchImage],
    groups: Groups,
    is_eligible: np.ndarray,
    is_preferred: np.ndarray,
    target_count: int,
) -> list[int]:
    """Return the indices of about `target_count` eligible images: whole groups, if they suffice."""
    all_groups = _list_members(images, groups)
    eligible_groups = [group for group in all_groups if is_eligible[group].all()]
    eligible_groups.sort(key=lambda group: not is_preferred[group].any())
    selected: list[int] = []
    oversized_groups = []
    for group in eligible_groups:
        if len(selected) + len(group) <= target_count or is_preferred[group].any():
            selected += group
        else:
            oversized_groups.append(group)
    if len(selected) >= target_count / 2:
        return selected
    smallest_group = min(oversized_groups, key=len, default=[])
    if smallest_group and len(selected) + len(smallest_group) <= len(images) / 2:
        return selected + smallest_group
    is_available = is_eligible.copy()
    is_available[selected] = False
    largest_group = max(all_groups, key=lambda group: is_available[group].sum())
    chain = _order_along_chain(groups, largest_group[0])
    return selected + _cut_chain(images, chain, is_available, target_count - len(selected))


class _Planner:
    """Assigns the sources in order. A group joins the side that earlier sources have it on."""

    def __init__(self, has_several_sources: bool) -> None:
        self._has_several_sources = has_several_sources
        self.training_images: list[SearchImage] = []
        self._validation_images: list[SearchImage] = []

    def add_source(self, source: TrainingSource, images: list[SearchImage]) -> Holdout:
        everything = np.ones(len(images), bool)
        holdout = Holdout(everything, ~everything, ~everything)
        if source.holds_out:
            holdout = self._hold_out(source.annotations, images)
        self.training_images += compress(images, holdout.is_training & source.is_read)
        self._validation_images += compress(images, holdout.is_validation & source.is_read)
        return holdout

    def _hold_out(self, annotations: Annotations, images: list[SearchImage]) -> Holdout:
        is_prelabel = find_unchanged_prelabels(annotations)
        is_validation = np.zeros(len(images), bool)
        # The other sources provide the validation images for a source of one image.
        if is_prelabel.all() or (self._has_several_sources and len(images) == 1):
            return Holdout(~is_validation, is_validation, is_prelabel)
        target_count = get_validation_count(annotations, int((~is_prelabel).sum()))
        is_in_training = _mask_near_duplicates(images, ~is_prelabel, self.training_images)
        is_eligible = ~is_prelabel & ~is_in_training
        is_preferred = _mask_near_duplicates(images, is_eligible, self._validation_images)
        groups = group_near_duplicates(images)
        is_validation[_select_groups(images, groups, is_eligible, is_preferred, target_count)] = (
            True
        )
        group_sizes = np.bincount(groups.labels)
        return Holdout(
            ~is_validation, is_validation, is_prelabel, group_sizes[group_sizes > 1].tolist()
        )


def plan_holdouts(sources: Sequence[TrainingSource]) -> list[Holdout]:
    """Return the holdout of each source. A source moves no image of an earlier one.

    A held-out image that still has a near-duplicate in training, beside the cut in a chain or in
    another source, is in neither split. If that applies to all of them, they are kept.
    """
    planner = _Planner(has_several_sources=len(sources) > 1)
    image_lists = [load_search_images(source.annotations) for source in sources]
    holdouts = list(map(planner.add_source, sources, image_lists))
    distinct_masks = [
        holdout.is_validation
        & ~_mask_near_duplicates(images, holdout.is_validation, planner.training_images)
        for holdout, images in zip(holdouts, image_lists, strict=True)
    ]
    if not any(is_distinct.any() for is_distinct in distinct_masks):
        return holdouts
    return [
        replace(holdout, is_validation=is_distinct)
        for holdout, is_distinct in zip(holdouts, distinct_masks, strict=True)
    ]
