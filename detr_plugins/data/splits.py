"""A data set's splits, validated and repaired, with one list of classes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, format_suggestion
from ..files import Paths, as_paths
from ..structures.annotations import Annotations, MaskMode
from ..structures.class_names import as_class_names, find_unmatched_class_names, merge_class_names
from .concat import concat_annotations
from .discovery.file_report import FileReport
from .discovery.label_overrides import apply_overrides, find_overrides
from .discovery.pairing import DiscoveredFiles
from .discovery.prelabel_record import PRELABEL_RECORD_NAME
from .discovery.split_names import SPLITS, UNSPLIT
from .formats.coco import CocoFile, read_annotations
from .holdout import Holdout, TrainingSource, plan_holdouts
from .scan import DirectoryScan, LazyLabels

_DISTINCT_SUBSET = "distinct"
ONLY_PRELABELS_MESSAGE = (
    "no image can be held out for validation, because the labels are unchanged pre-labels. Correct "
    "some, or add labeled data with another --data. If you have checked all of them, delete "
    f"{PRELABEL_RECORD_NAME}."
)

# By image path: the labels and the path that are read instead, or None if the image is dropped.
type Replacements = Mapping[str, tuple[LazyLabels, str] | None]


def _match_image_paths(annotations: Annotations, paths: Collection[str]) -> np.ndarray:
    """Return a boolean for each image: whether its path is in `paths`."""
    return np.array([path in paths for path in annotations.get_image_paths()], bool)


class Split(NamedTuple):
    """One source of a split's objects: one format's labels in one directory."""

    labels: LazyLabels
    name: str | None = None  # The split that the labels belong to on disk.
    # The subset that is read: 'train' or 'val' of labels that serve both, or 'distinct' if only
    # duplicates are excluded. With None, it is everything in `labels.path`.
    subset: str | None = None
    replacements: Replacements = MappingProxyType({})


def _plan_holdouts(sources: Sequence[Split], masks: MaskMode) -> dict[LazyLabels, Holdout]:
    """Return the holdout of each of the training `sources`, by its labels."""
    training_sources = []
    for source in sources:
        annotations = source.labels.read(masks)
        dropped_paths = {path for path, override in source.replacements.items() if not override}
        is_read = ~_match_image_paths(annotations, dropped_paths)
        training_sources.append(TrainingSource(annotations, is_read, source.subset == "train"))
    holdouts = plan_holdouts(training_sources)
    return {source.labels: holdout for source, holdout in zip(sources, holdouts, strict=True)}


class NoValidationImagesError(InputError):
    """Nothing can be held out, because all labels are unchanged pre-labels."""


class SplitList(list[Split]):
    """All the sources of one split, which are concatenated on loading.

    Args:
        plan_holdouts: Returns the holdout of each source whose subset is 'train' or 'val'.
    """

    def __init__(
        self,
        sources: Iterable[Split] = (),
        plan_holdouts: Callable[[MaskMode], Mapping[LazyLabels, Holdout]] = lambda masks: {},
    ) -> None:
        super().__init__(sources)
        self._plan_holdouts = plan_holdouts

    @property
    def has_holdout(self) -> bool:
        """Whether any source is held out from training labels, for lack of a validation split."""
        return any(source.subset == "val" for source in self)

    def _get_holdout(self, source: Split, masks: MaskMode, trained_on: Collection[str]) -> Holdout:
        holdout = self._plan_holdouts(masks)[source.labels]
        return holdout.restore_for_weights(source.labels.read(masks), trained_on)

    def describe_holdout(self, masks: MaskMode, trained_on: Collection[str] = ()) -> list[str]:
        """Return notes on how the validation images were held out. The arguments are `load`'s."""
        sources = (source for source in self if source.subset == "val")
        holdouts = (self._get_holdout(source, masks, trained_on) for source in sources)
        return [note for holdout in holdouts for note in holdout.format_notes()]

    def load(
        self, masks: MaskMode = MaskMode.SKIP, repair: bool = True, trained_on: Collection[str] = ()
    ) -> Annotations:
        """Read and concatenate the sources.

        Each source holds out its own images, so adding one moves none of the earlier ones' images.

        Args:
            masks: Whether segmentations are skipped, optional or required.
            repair: Whether to repair invalid boxes. Otherwise they are kept as labeled.
            trained_on: The content hashes of the images that the weights in use trained on. Weights
                of an earlier release keep the holdout that they were trained with.
        """
        subsets = []
        has_prelabels = False
        replacement_paths: dict[LazyLabels, set[str]] = defaultdict(set)
        for source in self:
            subset = source.labels.read(masks)
            if source.subset in ("train", "val"):
                holdout = self._get_holdout(source, masks, trained_on)
                has_prelabels |= bool(holdout.is_prelabel.any())
                is_validation = source.subset == "val"
                subset = subset.select_images(
                    holdout.is_validation if is_validation else holdout.is_training
                )
            if source.replacements:
                paths = subset.get_image_paths()
                for labels, path in filter(None, map(source.replacements.get, paths)):
                    replacement_paths[labels].add(path)
                subset = subset.drop_copies(_match_image_paths(subset, source.replacements))
            subsets.append(subset)
        for labels, selected_paths in replacement_paths.items():
            annotations = labels.read(masks)
            subset = annotations.select_images(_match_image_paths(annotations, selected_paths))
            subsets.append(replace(subset, repairs=Counter()))  # Their own source counts these.
        if not any(subset.images for subset in subsets):
            label_paths = ", ".join(str(subset.path) for subset in subsets)
            if has_prelabels:
                raise NoValidationImagesError(f"{label_paths}: {ONLY_PRELABELS_MESSAGE}")
            raise InputError(f"{label_paths}: too few distinct images for training and validation.")
        finalize = Annotations.repair_boxes if repair else Annotations.clear_ignored_flags
        return concat_annotations([finalize(subset) for subset in subsets])

    def load_with_any_masks(
        self, repair: bool = True, trained_on: Collection[str] = ()
    ) -> Annotations:
        """Load for AP: with masks if every object has one, and without panoptic stuff segments.

        Args:
            repair: Whether to repair invalid boxes. Otherwise they are kept as labeled.
            trained_on: As for `load`.
        """
        return self.load(MaskMode.OPTIONAL, repair, trained_on).drop_stuff()


def make_coco_file_split(
    path: Path, image_directory: Path | None = None, crowds_as_objects: bool = False
) -> Split:
    """Return a source that reads a whole COCO file."""
    labels = LazyLabels(path, CocoFile(path, image_directory).read)
    return Split(labels.clear_crowd_flags() if crowds_as_objects else labels)


def load_coco_file(
    path: Path, image_directory: Path | None = None, masks: MaskMode = MaskMode.SKIP
) -> Annotations:
    """Read a COCO file, and validate its images."""
    return CocoFile(path, image_directory).read(masks)


class DataFolder:
    """The labels that file discovery finds in one or more data directories.

    Args:
        root: A directory or an annotation file, or a list of them to concatenate.
        panoptic: Whether to read panoptic annotations instead of instance annotations.
        crowds_as_objects: Whether to ignore `iscrowd`, so that crowds count as ordinary objects.

    Attributes:
        roots: The distinct paths in `root`.
        splits: The splits that have labels on disk, and `UNSPLIT` for labels without a split.
    """

    def __init__(
        self, root: Paths, panoptic: bool = False, crowds_as_objects: bool = False
    ) -> None:
        self.roots = list({path.resolve(): path for path in as_paths(root)}.values())
        if not self.roots:
            raise InputError("The list of data directories is empty.")
        self._scans = [DirectoryScan(path, panoptic, self.roots) for path in self.roots]
        self._labels = {
            (discovered, split): labels.clear_crowd_flags() if crowds_as_objects else labels
            for scan in self._scans
            for split, labels_by_format in scan.labels.items()
            for discovered, labels in labels_by_format.items()
        }
        self._overrides = {}
        splits = {split for _, split in self._labels}
        if len(self._scans) > 1:
            candidates = [scan.get_selected_candidates() for scan in self._scans]
            self._overrides = find_overrides(candidates)
            overridden_splits = {candidate.split for candidate in self._overrides}
            nonempty_splits = {
                candidate.split
                for candidate in chain.from_iterable(candidates)
                if self._overrides.get(candidate, candidate)
            }
            splits -= overridden_splits - nonempty_splits
        self.splits = [split for split in (UNSPLIT, *SPLITS) if split in splits]
        self._holdouts: dict[MaskMode, dict[LazyLabels, Holdout]] = {}

    def _get_holdouts(self, masks: MaskMode) -> dict[LazyLabels, Holdout]:
        if masks not in self._holdouts:
            self._holdouts[masks] = _plan_holdouts(self.source("train"), masks)
        return self._holdouts[masks]

    def _get_replacements(self, discovered: DiscoveredFiles, split: str) -> Replacements:
        return {
            candidate.image: override
            and (self._labels[override.discovered, override.split], override.image)
            for candidate, override in self._overrides.items()
            if (candidate.discovered, candidate.split) == (discovered, split)
            and override != candidate
        }

    def _get_sources(
        self, scan: DirectoryScan, split: str, subset: str | None = None
    ) -> list[Split]:
        """Return one source for each format that labels `split` in `scan`."""
        sources = []
        for discovered in scan.labels.get(split, ()):
            replacements = self._get_replacements(discovered, split)
            default_subset = _DISTINCT_SUBSET if replacements or scan.get_copies(split) else None
            labels = self._labels[discovered, split]
            sources.append(Split(labels, split, subset or default_subset, replacements))
        return sources

    def _get_trainval_sources(self, scan: DirectoryScan, split: str) -> list[Split]:
        """Return the sources of `split`, holding out training images if `scan` has no 'val'."""
        if "val" in scan.labels:
            names = ("train", UNSPLIT) if split == "train" else ("val",)
            return [source for name in names for source in self._get_sources(scan, name)]
        subset = "train" if split == "train" else "val"
        unsplit_sources = self._get_sources(scan, UNSPLIT, None if split == "test" else subset)
        return self._get_sources(scan, "train", subset) + unsplit_sources

    def source(self, split: str) -> SplitList:
        """Return the sources of a split.

        Args:
            split: 'train', 'val' or 'test'. Without test labels, 'test' is the validation split,
                or all of the labels that have no split.
        """
        if split not in SPLITS:
            raise InputError(f"split must be one of {list(SPLITS)}, not {split!r}.")
        sources = SplitList(plan_holdouts=self._get_holdouts)
        for scan in self._scans:
            if split == "test" and "test" in self.splits:
                sources.extend(self._get_sources(scan, "test"))
            else:
                sources.extend(self._get_trainval_sources(scan, split))
        if not sources:
            root_names = ", ".join(map(str, self.roots))
            raise InputError(f"{root_names} has no {split} split, only {self.splits}.")
        return sources

    @property
    def is_trainable(self) -> bool:
        return "train" in self.splits or UNSPLIT in self.splits

    def get_training_classes(self) -> list[str] | None:
        """Return the classes of the training split, or None if there is no such split."""
        if not self.is_trainable:
            return None
        training_annotations = [
            read_annotations(source.labels.path)
            if source.labels.path.suffix == ".json"
            else source.labels.read(MaskMode.SKIP)
            for source in self.source("train")
        ]
        return resolve_classes(training_annotations, None)

    def list_images(self) -> list[str]:
        """Return the paths of the images, without validating any."""
        return [image for scan in self._scans for image in scan.list_images()]

    def get_file_report(self) -> FileReport:
        file_report = FileReport.merge(scan.get_file_report() for scan in self._scans)
        return apply_overrides(file_report, self._overrides)


def load_panoptic_split(root: Paths, split: str) -> Annotations | None:
    """Return the panoptic annotations of `split`, or None if the data has none for it."""
    sources = DataFolder(root, panoptic=True).source(split)
    if not all("panoptic" in source.labels.path.name for source in sources):
        return None
    annotations = sources.load(repair=False)
    return annotations if annotations.is_panoptic else None


def resolve_classes(
    training_annotations: Sequence[Annotations], configured_classes: Sequence[Any] | str | None
) -> list[str]:
    """Return the validated `configured_classes`, or without any, those of `training_annotations`."""
    if configured_classes is None or configured_classes in ((), []):
        return merge_class_names(map(Annotations.get_real_classes, training_annotations))
    names = as_class_names(configured_classes)
    known_names = merge_class_names(annotations.classes for annotations in training_annotations)
    if unknown_names := find_unmatched_class_names(names, known_names):
        raise InputError(
            f"The configured class {unknown_names[0]!r} is not in {training_annotations[0].path}, "
            f"which has {resolve_classes(training_annotations, None)}."
            f"{format_suggestion(unknown_names[0], known_names)}"
        )
    if len(set(names)) < len(names):
        raise InputError(f"classes={names} lists a class twice.")
    return names
