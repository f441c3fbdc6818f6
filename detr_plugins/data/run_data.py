"""The data of a run, loaded once: its splits, its classes and its excluded images."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Self

from ..errors import InputError, format_count
from ..image.pixel_range import PixelRange
from ..structures.annotations import Annotations, MaskMode
from ..structures.class_names import find_unmatched_class_names
from ..structures.holdout import VALIDATION_FRACTION, exclude_training_images
from .dataset_spec import DatasetSpec
from .discovery.file_report import FileReport
from .discovery.split_names import UNSPLIT
from .near_duplicates.flags import (
    SKIPPED_SEARCH_NOTE,
    describe_near_duplicates,
    flag_near_duplicates,
    is_search_fast,
)
from .splits import DataFolder, SplitList, resolve_classes

_MAX_LOGGED_CLASSES = 20
_VALIDATION_HINT = (
    "Validation needs images that neither this run nor its starting weights train on. Add a "
    "directory that has some, such as the earlier run's data, with another --data or in data_root."
)
_TEST_HINT = "To evaluate on training images, set test_dataloader.dataset.split=train."


class LoadedDataset(NamedTuple):
    """One data set of a split. A `ConcatDataset` has several."""

    sources: SplitList
    annotations: Annotations
    excluded_hashes: Sequence[str] = ()  # The content hashes of its removed training images.
    is_training: bool = False  # Whether it was requested as the training split.
    directory: DataFolder | None = None  # None if `ann_file` names its labels.
    mask_mode: MaskMode = MaskMode.SKIP
    repair: bool = True
    holdout_notes: Sequence[str] = ()

    def reload_for_weights(self, trained_on: Collection[str]) -> Self:
        """Return the data set with the holdout that suits weights with the hashes `trained_on`."""
        if not any(source.subset in ("train", "val") for source in self.sources):
            return self
        return self._replace(
            annotations=self.sources.load(self.mask_mode, self.repair, trained_on),
            holdout_notes=self.sources.describe_holdout(self.mask_mode, trained_on),
        )

    def exclude_training_images(self, training_hashes: set[str], hint: str) -> Self:
        """Remove the training images. If none remains, raise an error that ends with `hint`."""
        if self.is_training:
            return self
        excluded_hashes = sorted(self.annotations.get_content_hashes() & training_hashes)
        annotations, _ = exclude_training_images(self.annotations, excluded_hashes, hint)
        return self._replace(annotations=annotations, excluded_hashes=excluded_hashes)

    def __str__(self) -> str:
        annotations = self.annotations
        summary = (
            f"{len(annotations.images)} images, {len(annotations.labels)} objects, "
            f"from {annotations.path}"
        )
        if self.sources.has_holdout:
            summary += (
                f" (without a validation split, a seeded {VALIDATION_FRACTION:.0%} is held out)"
            )
        if self.excluded_hashes:
            summary += (
                f" ({len(self.excluded_hashes)} training images are left out, "
                "and the rest were held out)"
            )
        repairs = [f"{count} {description}" for description, count in annotations.repairs.items()]
        return "; ".join([summary, *repairs, *self.holdout_notes])


class RunData(NamedTuple):
    splits: Mapping[str, Sequence[LoadedDataset]]
    classes: list[str]
    ignored_classes: list[str]  # Their objects are dropped.
    pixel_range: Sequence[float] | None
    is_search_skipped: bool = False  # Whether the search for near-duplicates would take too long.

    def get_annotations(self, split: str) -> list[Annotations]:
        return [dataset.annotations for dataset in self.splits.get(split, ())]

    def _iterate_annotations(self) -> Iterator[Annotations]:
        for split in self.splits:
            yield from self.get_annotations(split)

    def get_content_hashes(self, split: str) -> set[str]:
        return set().union(*map(Annotations.get_content_hashes, self.get_annotations(split)))

    def get_max_object_count(self) -> int:
        """Return the maximum number of objects in an image of any split."""
        return max(map(Annotations.get_max_object_count, self._iterate_annotations()), default=0)

    def get_thing_labels(self) -> list[int]:
        stuff = {name for annotations in self._iterate_annotations() for name in annotations.stuff}
        return [label for label, name in enumerate(self.classes) if name not in stuff]

    def _format_classes(self) -> str:
        text = f"{format_count(len(self.classes), 'class')}: {self.classes[:_MAX_LOGGED_CLASSES]}"
        if len(self.classes) > _MAX_LOGGED_CLASSES:
            text += " and more"
        if self.ignored_classes:
            text += f"; left out: {self.ignored_classes}"
        return text

    def format_notes(self) -> list[str]:
        """Return the log lines that describe the files, splits, classes and pixel range."""
        directories = dict.fromkeys(dataset.directory for dataset in self.splits.get("train", ()))
        file_reports = [directory.get_file_report() for directory in directories if directory]
        notes = FileReport.merge(file_reports).format_lines() if file_reports else []
        for split, datasets in self.splits.items():
            notes += [f"{split}: {dataset}" for dataset in datasets]
            for annotations in self.get_annotations(split):
                notes += [f"{split}: {note}" for note in describe_near_duplicates(annotations)]
        if self.is_search_skipped:
            notes.append(SKIPPED_SEARCH_NOTE)
        notes.append(self._format_classes())
        image_ranges = map(Annotations.compute_pixel_range, self._iterate_annotations())
        if self.pixel_range and any(image_ranges):
            black, white = self.pixel_range
            notes.append(
                f"In images that are not 8-bit, black is {black:g} and white is {white:g}."
            )
        return notes


def load_splits(
    dataset_configs: Mapping[str, Sequence[Mapping[str, Any]]],
) -> dict[str, list[LoadedDataset]]:
    """Load the data sets of each split. Labels that two splits share are read once."""
    scan_roots = cache(DatasetSpec.scan_roots)
    splits: dict[str, list[LoadedDataset]] = {}
    for split, configs in dataset_configs.items():
        for config in configs:
            spec = DatasetSpec.from_config(config)
            source_split = config.get("split") or split
            directory = None if spec.ann_file else scan_roots(spec)
            sources = directory.source(source_split) if directory else spec.get_split(source_split)
            mask_mode = MaskMode.from_required(bool(config.get("masks")))
            repair = not config.get("strict")
            dataset = LoadedDataset(
                sources,
                sources.load(mask_mode, repair),
                is_training=source_split == "train",
                directory=directory,
                mask_mode=mask_mode,
                repair=repair,
            )
            splits.setdefault(split, []).append(dataset)
    return splits


def collect_pretraining_hashes(
    splits: Mapping[str, Sequence[LoadedDataset]],
    get_hashes: Callable[[Annotations | None], set[str]],
) -> set[str]:
    """Return the content hashes of the images that the initial weights trained on.

    Args:
        get_hashes: Their metadata's `get_training_image_hashes`. For weights of release 0.1.0, it
            needs the whole file that they held validation images out of.
    """
    unsplit_annotations = [
        source.labels.read(dataset.mask_mode)
        for dataset in splits.get("val", ())
        for source in dataset.sources
        if source.subset == "val"
    ]
    return get_hashes(None).union(*map(get_hashes, unsplit_annotations))


def flag_against_training_split(
    annotations: Annotations,
    sources: SplitList,
    directory: DataFolder,
    trained_on: Collection[str] = (),
) -> Annotations:
    """Flag the `annotations` of `sources` that are near-duplicates of the directory's training images.

    Nothing is flagged if `sources` include the training images, or if the search would be slow.
    """
    includes_training = any(
        source.name in ("train", UNSPLIT) and source.subset != "val" for source in sources
    )
    has_images = all(image.content_hash for image in annotations.images)
    if includes_training or not (directory.is_trainable and has_images):
        return annotations
    with suppress(InputError):  # Scoring must work without a readable training split.
        if is_search_fast(directory.list_images()):
            training_annotations = directory.source("train").load(trained_on=trained_on)
            return flag_near_duplicates(annotations, [training_annotations])
        warnings.warn(SKIPPED_SEARCH_NOTE, stacklevel=1)
    return annotations


def _flag_validation_images(data: RunData) -> RunData:
    training_annotations = data.get_annotations("train")
    training_paths = (
        str(image.path) for annotations in training_annotations for image in annotations.images
    )
    if not is_search_fast(training_paths):
        return data._replace(is_search_skipped=True)
    datasets = [
        dataset
        if dataset.is_training
        else dataset._replace(
            annotations=flag_near_duplicates(dataset.annotations, training_annotations)
        )
        for dataset in data.splits["val"]
    ]
    return data._replace(splits={**data.splits, "val": datasets})


def _check_splits_have_objects(data: RunData) -> None:
    for split in data.splits:
        remapped = [
            annotations.remap_classes(data.classes, data.ignored_classes)
            for annotations in data.get_annotations(split)
        ]
        if not any(annotations.has_objects() for annotations in remapped):
            purpose = "train on" if split == "train" else "score against"
            raise InputError(
                f"The {split} split of {remapped[0].path} has no objects to {purpose}."
                f"{remapped[0].explain_no_objects()}"
            )


def build_training_data(
    splits: Mapping[str, Sequence[LoadedDataset]],
    configured_classes: Any,
    configured_range: Sequence[float] | None,
    pretraining_hashes: set[str],
) -> RunData:
    """Resolve the classes and the pixel range, and exclude training images from validation.

    The validation images that are near-duplicates of training images are flagged.

    Args:
        splits: The result of `load_splits`.
        configured_classes: The config's `classes`, or None for the training split's.
        configured_range: The config's `pixel_range`, or None for the training split's.
        pretraining_hashes: The content hashes of the images that the initial weights trained on.
    """
    splits = {
        split: [dataset.reload_for_weights(pretraining_hashes) for dataset in datasets]
        for split, datasets in splits.items()
    }
    training_annotations = [dataset.annotations for dataset in splits["train"]]
    classes = resolve_classes(training_annotations, configured_classes)
    labeled_classes = resolve_classes(training_annotations, None)
    ignored_classes = find_unmatched_class_names(labeled_classes, classes)
    image_ranges = list(filter(None, map(Annotations.compute_pixel_range, training_annotations)))
    pixel_range = configured_range or PixelRange.from_union(image_ranges)
    data = RunData(splits, classes, ignored_classes, pixel_range)
    training_hashes = data.get_content_hashes("train") | pretraining_hashes
    validation_datasets = [
        dataset.exclude_training_images(training_hashes, _VALIDATION_HINT)
        for dataset in splits.get("val", ())
    ]
    if validation_datasets:
        data = _flag_validation_images(data._replace(splits={**splits, "val": validation_datasets}))
    _check_splits_have_objects(data)
    return data


def build_test_data(
    datasets: Sequence[LoadedDataset],
    classes: Any,
    ignored_classes: Sequence[str],
    training_hashes: set[str],
    pixel_range: Sequence[float] | None,
    scored: bool = True,
) -> RunData:
    """Exclude the training images from `datasets`, which must have objects if they are `scored`."""
    test_datasets = []
    for dataset in datasets:
        dataset = dataset.reload_for_weights(training_hashes)
        dataset = dataset.exclude_training_images(training_hashes, _TEST_HINT)
        if scored and dataset.directory:
            annotations = flag_against_training_split(
                dataset.annotations, dataset.sources, dataset.directory, training_hashes
            )
            dataset = dataset._replace(annotations=annotations)
        test_datasets.append(dataset)
    data = RunData({"test": test_datasets}, list(classes), list(ignored_classes), pixel_range)
    if scored:
        _check_splits_have_objects(data)
    return data
