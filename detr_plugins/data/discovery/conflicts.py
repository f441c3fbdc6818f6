"""Conflict resolution within one directory: each image is read once, from one label file."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...errors import InputError, format_count
from ...image.similarity import are_images_similar
from ...outputs import OutputType, is_package_output
from .background import BackgroundEvidence
from .duplicates import find_originals
from .file_index import FileIndex
from .label_comparison import find_label_conflicts
from .pairing import Candidate, DiscoveredFiles, Pairs
from .split_names import SPLITS, UNSPLIT, find_split

DUPLICATE_IMAGE_REASON = "copies of images that are read"
DUPLICATE_LABEL_REASON = "labels that repeat those that are read"
_ALTERNATE_ENCODING_REASON = "other encodings of images that are read"
_AMBIGUOUS_STEM_REASON = "different images with one label file. Give each a unique stem"


def is_visualization(image: str) -> bool:
    """Return whether this package drew `image`."""
    return is_package_output(Path(image), OutputType.IMAGE)


def _is_unsplit_label_file(candidate: Candidate) -> bool:
    """Rank such a candidate last, so that a conversion does not hide the declared splits."""
    return candidate.discovered.has_file_per_image and candidate.split == UNSPLIT


def _exclude_shared_labels(splits: Iterable[Pairs]) -> dict[str, str]:
    """Return the files to exclude, with the reasons, where several images share one label file."""
    images_by_label: dict[str, dict[str, None]] = defaultdict(dict)  # Ordered sets.
    for pairs in splits:
        for image, label in pairs.items():
            if label:
                images_by_label[label][image] = None
    excluded: dict[str, str] = {}
    for label, (first, *others) in images_by_label.items():
        if others and are_images_similar([first, *others]):
            excluded |= dict.fromkeys(others, _ALTERNATE_ENCODING_REASON)
        elif others:
            excluded |= dict.fromkeys([first, *others, label], _AMBIGUOUS_STEM_REASON)
    return excluded


class ConflictResolver:
    """Selects the first of the candidates with equal image content: by format, then by split.

    Args:
        file_index: The files of the data directory.
        formats: Each format's files, in the order of their precedence.
        deduplicate: If false, every labeled candidate is read.

    Attributes:
        selected: The candidates that are read.
        selected_pairs: The same, by format and split.
        copies: By split, the images that are read from another file, or into another split.
        excluded: The reason for excluding each file of the other candidates.
    """

    def __init__(
        self, file_index: FileIndex, formats: Sequence[DiscoveredFiles], deduplicate: bool
    ) -> None:
        self._file_index = file_index
        self._formats = formats
        self.excluded: dict[str, str] = {}
        self.copies: dict[str, list[str]] = defaultdict(list)
        self._unmatched_labels = [
            label
            for discovered in formats
            if discovered.has_file_per_image
            for label in discovered.unmatched_labels
        ]
        self._candidates = [
            candidate
            for discovered in formats
            for candidate in self._iterate_candidates(discovered)
        ]
        self._duplicate_labels: list[tuple[Candidate, Candidate]] = []
        self._unlabeled: list[Candidate] = []  # No format labels their content.
        selected = self._select_candidates() if deduplicate else set(self._candidates)
        self.selected = [candidate for candidate in self._candidates if candidate in selected]
        self.selected_pairs = self._group_selected_pairs()

    def _iterate_candidates(self, discovered: DiscoveredFiles) -> Iterator[Candidate]:
        """Yield a format's candidates by precedence, except those that share a label file."""
        all_splits = discovered.get_pairs()
        splits = {split: all_splits[split] for split in (*SPLITS, UNSPLIT) if split in all_splits}
        excluded = _exclude_shared_labels(splits.values()) if discovered.has_file_per_image else {}
        self.excluded |= excluded
        for split, pairs in splits.items():
            duplicate_pairs = [
                (image, label)
                for label, image in discovered.duplicate_labels.items()
                if image in pairs
            ]
            for image, label in [*pairs.items(), *duplicate_pairs]:
                if image not in excluded:
                    yield Candidate(discovered, split, image, label)

    def _select_candidates(self) -> set[Candidate]:
        labeled_images = [
            image
            for discovered in self._formats
            for pairs in discovered.get_pairs().values()
            for image, label in pairs.items()
            if label
        ]
        unlabeled = [candidate for candidate in self._candidates if not candidate.label]
        unlabeled_images = [candidate.image for candidate in unlabeled]
        originals = find_originals([*labeled_images, *unlabeled_images])
        selected_by_content: dict[str, Candidate] = {}

        def select_candidate(candidate: Candidate) -> None:
            image = candidate.image
            first = selected_by_content.setdefault(originals.get(image, image), candidate)
            if first is candidate:
                return
            if (image, candidate.split) != (first.image, first.split):
                self.copies[candidate.split].append(image)
            self.excluded[image] = DUPLICATE_IMAGE_REASON
            if candidate.label and (image, candidate.label) != (first.image, first.label):
                self.excluded[candidate.label] = DUPLICATE_LABEL_REASON
                self._duplicate_labels.append((first, candidate))

        for candidate in sorted(self._candidates, key=_is_unsplit_label_file):
            if candidate.label:
                select_candidate(candidate)

        labeled_content = set(labeled_images)  # They came first, so they are the originals.
        self._unlabeled = [
            candidate
            for candidate in unlabeled
            if originals.get(candidate.image, candidate.image) not in labeled_content
            and not is_visualization(candidate.image)
        ]
        if self._unlabeled:
            evidence = BackgroundEvidence(selected_by_content.values(), self._unmatched_labels)
            for candidate in self._unlabeled:
                if reason := evidence.get_exclusion_reason(candidate):
                    self.excluded[candidate.image] = reason
                else:
                    select_candidate(candidate)
        return set(selected_by_content.values())

    def _group_selected_pairs(self) -> dict[DiscoveredFiles, dict[str, Pairs]]:
        splits_by_format: dict[DiscoveredFiles, dict[str, Pairs]] = {
            discovered: {} for discovered in self._formats
        }
        for discovered, split, image, label in self.selected:
            splits_by_format[discovered].setdefault(split, {})[image] = label
        for discovered, splits in splits_by_format.items():
            if not discovered.has_file_per_image:
                # A COCO file without any images stays, so that its reader says which are missing.
                for split in discovered.sources:
                    if not discovered.get_pairs()[split]:
                        splits[split] = {}
        return splits_by_format

    def get_labeled_images(self) -> list[str]:
        return [candidate.image for candidate in self.selected if candidate.label]

    def check_consistency(self) -> None:
        """Raise `InputError` if a split is incomplete, or an image has two different label sets."""
        self._check_splits()
        if conflicts := find_label_conflicts(self._duplicate_labels):
            raise InputError(_describe_conflicts(conflicts))

    def _check_splits(self) -> None:
        """Reject a split without labels or images, which a holdout would silently replace."""
        present_splits = {candidate.split for candidate in self._candidates if candidate.label}
        present_splits |= {split for splits in self.selected_pairs.values() for split in splits}
        for discovered, split, image, _ in self._unlabeled:
            # Beside unsplit labels, a directory such as runs/val is another program's output.
            is_declared = image in discovered.listed_images or UNSPLIT not in present_splits
            if (
                split in {"train", "val"} - present_splits
                and is_declared
                and (self.selected_pairs[discovered] or not present_splits)
            ):
                raise InputError(
                    f"{discovered.sources[split]}: no image of the {split} split has a label file, "
                    f"the first being {image}."
                )
        if UNSPLIT in present_splits:
            present_splits.add("train")
        label_by_directory = {os.path.dirname(label): label for label in self._unmatched_labels}
        for directory, label in label_by_directory.items():
            split = find_split(*self._file_index.get_relative_parts(directory))
            if split in {"train", "val"} - present_splits:
                raise InputError(
                    f"The {split} split has label files, such as {label}, and none of their images. "
                    "Restore the images, or move the label files away."
                )


def _describe_conflicts(conflicts: Sequence[tuple[Candidate, Candidate]]) -> str:
    first, second = conflicts[0]
    images = " and its copy ".join(dict.fromkeys([first.image, second.image]))
    label_files = " and ".join(dict.fromkeys([str(first.label), str(second.label)]))
    return (
        f"The image {images} has two different sets of labels, in {label_files} "
        f"({format_count(len(conflicts), 'conflict')} in all). Delete the wrong labels. Or move the correct "
        "ones, with copies of their images, to another directory, and pass that as a later --data."
    )
