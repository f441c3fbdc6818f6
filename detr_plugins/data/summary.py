"""The split summaries and sample images of `check-data`."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..files import Paths
from ..image.decode import read_image
from ..structures.annotations import Annotations, MaskMode
from ..structures.polygons import iterate_mask_crops, pair_labels_with_masks
from ..visualization.drawing import draw_boxes, make_contact_sheet, save_jpeg
from .discovery.file_report import FileReport
from .discovery.image_paths import NoImagesError, attach_image_paths
from .discovery.split_names import UNSPLIT
from .formats.coco import read_annotations
from .formats.image_validation import validate_images
from .near_duplicates.flags import describe_near_duplicates, flag_near_duplicates, flag_within_split
from .run_data import LoadedDataset, build_training_data
from .scan import is_coco_file
from .splits import ONLY_PRELABELS_MESSAGE, DataFolder, NoValidationImagesError

_MAX_SAMPLE_COUNT = 9
_SAMPLE_LONG_EDGE = 640


class SplitReport(NamedTuple):
    annotations: Annotations
    notes: list[str]

    def to_dict(self) -> dict:
        annotations = self.annotations
        return {
            "file": str(annotations.path),
            "images": len(annotations.images),
            "boxes": {
                name: count
                for name, count in annotations.count_objects_by_class().items()
                if name not in annotations.placeholders
            },
            "near_duplicates": annotations.count_near_duplicates(),
            "repairs": dict(annotations.repairs),
            "notes": self.notes + annotations.collect_notes(),
        }


def read_scoring_annotations(path: Path, masks: MaskMode = MaskMode.SKIP) -> Annotations:
    """Read a COCO file for scoring. Its images are optional: they give only EXIF orientations."""
    annotations = read_annotations(path, masks)
    with suppress(InputError):
        return validate_images(attach_image_paths(annotations))
    return annotations


def _inspect_coco_file(directory: DataFolder, crowds_as_objects: bool) -> SplitReport:
    sources = directory.source("test")
    notes = []
    try:
        annotations = sources.load(MaskMode.OPTIONAL)
    except NoImagesError:
        annotations = read_annotations(sources[0].labels.path).repair_boxes()
        if crowds_as_objects:
            annotations = annotations.clear_crowd_flags()
        notes.append("no images were found, so none was checked")
    else:
        annotations = flag_within_split(annotations)
        notes += describe_near_duplicates(annotations, "other")
    if not annotations.has_objects():
        raise InputError(
            f"{annotations.path} has no objects to train on.{annotations.explain_no_objects()}"
        )
    return SplitReport(annotations, notes)


def _load_all_splits(directory: DataFolder) -> dict[str, LoadedDataset]:
    splits = ["train", "val"] if directory.is_trainable else []
    splits += [split for split in directory.splits if split not in (UNSPLIT, *splits)]
    datasets: dict[str, LoadedDataset] = {}
    for split in splits:
        sources = directory.source(split)
        try:
            annotations = sources.load(MaskMode.OPTIONAL)
        except NoValidationImagesError:  # Pre-labels are checked before they are corrected.
            training_annotations = datasets["train"].annotations
            no_images = np.zeros(len(training_annotations.images), bool)
            annotations = replace(training_annotations.select_images(no_images), repairs=Counter())
        except NoImagesError:
            if split == "test" and datasets:  # The file report lists these labels.
                continue
            raise
        datasets[split] = LoadedDataset(
            sources, annotations, is_training=split == "train", mask_mode=MaskMode.OPTIONAL
        )
    return datasets


def _compare_with_training(datasets: Mapping[str, LoadedDataset]) -> dict[str, SplitReport]:
    """Report the images that the training split shares with the others, exactly or nearly."""
    training_annotations = datasets["train"].annotations
    training_hashes = training_annotations.get_content_hashes()
    other_splits = {split: datasets[split].annotations for split in datasets if split != "train"}
    flagged = flag_near_duplicates(training_annotations, list(other_splits.values()))
    notes = describe_near_duplicates(flagged, " or ".join(other_splits))
    reports = {"train": SplitReport(flagged, notes)}
    for split, annotations in other_splits.items():
        flagged = flag_near_duplicates(annotations, [training_annotations])
        notes = describe_near_duplicates(flagged)
        if leaked_hashes := annotations.get_content_hashes() & training_hashes:
            notes.append(
                f"{len(leaked_hashes)} images are also training images, and are not scored"
            )
        reports[split] = SplitReport(flagged, notes)
    return reports


def _inspect_splits(directory: DataFolder) -> dict[str, SplitReport]:
    datasets = _load_all_splits(directory)
    reports = {split: SplitReport(dataset.annotations, []) for split, dataset in datasets.items()}
    if directory.is_trainable:  # Run the same checks as training.
        splits = [split for split in ("train", "val") if datasets[split].annotations.images]
        build_training_data({split: [datasets[split]] for split in splits}, None, None, set())
        reports = _compare_with_training(datasets)
    classes = next(iter(datasets.values())).annotations.get_real_classes()
    for split, dataset in datasets.items():
        dataset.annotations.remap_classes(classes)  # Only to reject unknown classes.
        notes = reports[split].notes
        if not dataset.annotations.images:
            notes.append(ONLY_PRELABELS_MESSAGE)
        elif dataset.sources.has_holdout:
            notes.append("held out from the training images, by a seeded split")
            notes += dataset.sources.describe_holdout(dataset.mask_mode)
    return reports


def inspect_data(
    data: Paths, crowds_as_objects: bool = False
) -> tuple[dict[str, SplitReport], FileReport]:
    """Return a report of each split, as training would read it, and the status of every file."""
    directory = DataFolder(data, crowds_as_objects=crowds_as_objects)
    if len(directory.roots) == 1 and is_coco_file(directory.roots[0]):
        reports = {UNSPLIT: _inspect_coco_file(directory, crowds_as_objects)}
    else:
        reports = _inspect_splits(directory)
    return reports, directory.get_file_report()


def draw_samples(annotations: Annotations, path: Path) -> None:
    """Save a contact sheet of evenly spaced images, with their ground truth drawn on them."""
    pixel_range = annotations.compute_pixel_range()
    image_count = len(annotations.images)
    images = []
    for index in range(0, image_count, math.ceil(image_count / _MAX_SAMPLE_COUNT)):
        rgb = read_image(str(annotations.images[index].path), pixel_range)[..., ::-1]
        ground_truth = annotations.get_ground_truth(index)
        labels = ground_truth.labels
        labeled_masks = pair_labels_with_masks(labels, ground_truth.masks)
        mask_crops = iterate_mask_crops(labeled_masks, ground_truth.size or (0, 0))
        names = [annotations.classes[label] for label in labels]
        images.append(
            draw_boxes(rgb, ground_truth.xyxy_boxes, labels, names, _SAMPLE_LONG_EDGE, mask_crops)
        )
    save_jpeg(make_contact_sheet(images), path)
