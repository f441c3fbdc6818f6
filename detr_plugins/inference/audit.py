"""`detr_plugins.audit`: prediction on every split, and a ranking of probable label errors."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..data.concat import concat_annotations
from ..data.discovery.file_report import FileReport
from ..data.discovery.image_paths import NoImagesError
from ..data.discovery.split_names import UNSPLIT
from ..data.splits import DataFolder, SplitList
from ..errors import InputError
from ..evaluation.audit_report import to_finding, write_audit_page
from ..evaluation.label_errors import rank_label_errors
from ..files import Paths
from ..outputs import OutputType, check_output
from ..structures.annotations import Annotations
from ..validation import check_count, check_fraction
from .dataset_inference import predict_dataset
from .predictor import Predictor

if TYPE_CHECKING:
    from ..checkpoints.reading import WeightsSource
    from ..configuration.configs import ConfigSource


class _AuditedData(NamedTuple):
    annotations: Annotations  # Of all splits.
    splits: dict[str, Annotations]  # By name, in the order of `annotations`.
    file_report: FileReport


def _list_sources(directory: DataFolder) -> dict[str, SplitList]:
    """Return the sources of each split as it is on disk, without holding out any image."""
    sources = {
        source.labels: source._replace(subset=None)
        for split in directory.splits
        for source in directory.source("train" if split == UNSPLIT else split)
    }
    splits: dict[str, SplitList] = defaultdict(SplitList)
    for source in sources.values():
        splits[source.name or UNSPLIT].append(source)
    return splits


def _load_all_splits(data: Paths, crowds_as_objects: bool) -> _AuditedData:
    splits: dict[str, Annotations] = {}
    directory = DataFolder(data, crowds_as_objects=crowds_as_objects)
    for name, sources in _list_sources(directory).items():
        try:
            splits[name] = replace(sources.load_with_any_masks(), masks=None)
        except NoImagesError:
            if name != "test" or not splits:  # Otherwise, the file report lists these labels.
                raise
    annotations = concat_annotations(list(splits.values()))
    if not annotations.has_objects():
        raise InputError(
            f"{annotations.path} has no objects to audit.{annotations.explain_no_objects()}"
        )
    # Concatenation renames the images, but a finding names its image as the split does.
    images = [image for split in splits.values() for image in split.images]
    return _AuditedData(replace(annotations, images=images), splits, directory.get_file_report())


def _ignore_classes(annotations: Annotations, class_names: Collection[str]) -> Annotations:
    """Flag objects instead of dropping them, so that a detection on one is not a missing object."""
    is_ignored_class = np.array([name in class_names for name in annotations.classes])
    return replace(annotations, ignored=annotations.ignored | is_ignored_class[annotations.labels])


def audit(
    weights: "WeightsSource",
    data: Paths,
    *,
    config: "ConfigSource | None" = None,
    min_score: float = 0.05,
    report: str | os.PathLike | None = None,
    max_crops: int = 200,
    size: int | None = None,
    tile: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    pixel_range: Sequence[float] | None = None,
    crowds_as_objects: bool = False,
    runtime: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Rank the probable label errors in every split of `data`. No label is changed.

    The result's `findings` are sorted by descending `score`. Each has a `file_name`, a `bbox` (x, y,
    width, height) and a `kind`: 'missing', 'wrong_class', 'loose' or 'spurious'.

    Args:
        weights: As for `evaluate`. The model may have trained on `data`.
        data: As for `evaluate`.
        config: As for `Predictor`.
        min_score: The lowest score of a finding, from 0 to 1.
        report: The path of an HTML page of crops to write. By default, none is written.
        max_crops: The number of findings that the page shows.
        size: As for `Predictor`.
        tile: As for `Predictor`.
        device: As for `Predictor`.
        precision: As for `Predictor`.
        pixel_range: As for `Predictor`.
        crowds_as_objects: Ignore `iscrowd` in COCO files, so that each crowd is audited as an object.
        runtime: As for `Predictor`.
        threads: As for `Predictor`.
    """
    check_fraction("min_score", min_score)
    check_count("max_crops", max_crops)
    if report is not None:
        check_output(Path(report), OutputType.HTML, [weights])
    annotations, splits, file_report = _load_all_splits(data, crowds_as_objects)
    predictor = Predictor(
        weights,
        config,
        device,
        threshold=0,
        precision=precision,
        pixel_range=pixel_range,
        size=size,
        tile=tile,
        runtime=runtime,
        threads=threads,
    )
    missing_classes = annotations.find_unknown_classes(predictor.classes)
    annotations = _ignore_classes(annotations, missing_classes)
    if not annotations.has_objects():
        raise InputError(f"The model lacks every class that has objects: {missing_classes[:10]}.")

    get_training_hashes = predictor.engine.metadata.get_training_image_hashes
    training_hashes = set().union(*map(get_training_hashes, splits.values()))
    is_training_image = np.array(
        [image.content_hash in training_hashes for image in annotations.images]
    )
    detections = predict_dataset(predictor, annotations)
    errors = rank_label_errors(annotations, detections, is_training_image, min_score)
    image_splits = [name for name, split in splits.items() for _ in split.images]
    result = {
        "findings": [
            to_finding(error, annotations, image_splits[error.image_index]) for error in errors
        ],
        "min_score": min_score,
        "images": len(annotations.images),
        "labels": int((~annotations.crowd & ~annotations.ignored).sum()),
        "training_images": int(is_training_image.sum()),
        "classes_the_model_lacks": missing_classes,
        "repairs": dict(annotations.repairs),
        "file_report": file_report.format_lines(),
    }
    if report is not None:
        title = f"Label audit with {Path(weights).name}"
        write_audit_page(
            result, errors[:max_crops], annotations, predictor.pixel_range, title, Path(report)
        )
    return result
