"""Prediction and scoring on the images of an annotation file, in that file's classes."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..evaluation.average_precision import COCO_MAX_DETECTIONS
from ..evaluation.panoptic_quality import compute_image_pq_statistics, compute_panoptic_quality
from ..evaluation.predictions_file import to_coco_results
from ..evaluation.scoring import (
    DatasetEvaluation,
    evaluate_image,
    restrict_to_classes,
    summarize_evaluations,
)
from ..outputs import SUBMISSION_MEMBER, OutputType, atomic_write
from ..structures.annotations import Annotations, ImageRecord
from ..structures.class_names import match_class_indices
from ..structures.detections import ImageDetections
from ..structures.polygons import pair_labels_with_masks
from .predictor import Predictor

PanopticReader = Callable[[], Annotations | None]

_SORTED_BATCH_COUNT = 32  # Bounds the number of results that wait for an earlier image.


class _PanopticLabels(NamedTuple):
    annotations: Annotations  # restricted to the model's classes
    image_indices: dict[str | None, int]  # by content hash
    label_map: np.ndarray  # from the model's labels to those of `annotations`


def _build_label_map(predictor: Predictor, annotations: Annotations) -> np.ndarray:
    """Return the label in `annotations` of each model class, matched by name, or -1."""
    labels = match_class_indices(predictor.classes, annotations.classes)
    return np.array([labels.get(name, -1) for name in predictor.classes])


def _predict_by_size(
    predictor: Predictor, images: Sequence[ImageRecord]
) -> Iterator[ImageDetections]:
    """Yield detections in the order of `images`, which are predicted with equal sizes together."""
    window_length = 1 if predictor.batch_size == 1 else _SORTED_BATCH_COUNT * predictor.batch_size
    order = sorted(
        range(len(images)), key=lambda index: (index // window_length, images[index].size or ())
    )
    finished = {}
    next_index = 0
    for index, result in predictor.predict_items(order, lambda index: images[index].path):
        if isinstance(result, InputError):
            raise result
        finished[index] = ImageDetections(
            result.boxes, result.labels, result.scores, result.run_lengths, result.segments
        )
        while next_index in finished:
            yield finished.pop(next_index)
            next_index += 1


def predict_dataset(predictor: Predictor, annotations: Annotations) -> Iterator[ImageDetections]:
    """Yield each image's detections, with the labels of `annotations`.

    Detections of the model's other classes are dropped. Panoptic segments keep the model's labels.
    """
    label_map = _build_label_map(predictor, annotations)
    if (label_map < 0).all():
        raise InputError(
            f"The model's classes {predictor.classes[:10]} are not among "
            f"the data's {annotations.classes[:10]}."
        )
    predictor.wait_for_self_check()  # Otherwise its timing would change the scores' rounding.
    for detections in _predict_by_size(predictor, annotations.images):
        labels = label_map[detections.labels]
        detections = detections._replace(labels=labels)
        yield detections.select_by_index(np.flatnonzero(labels >= 0))


def _load_panoptic_labels(
    predictor: Predictor, read_panoptic: PanopticReader | None
) -> _PanopticLabels | None:
    if read_panoptic is None or (annotations := read_panoptic()) is None:
        return None
    image_indices = {image.content_hash: index for index, image in enumerate(annotations.images)}
    annotations, _ = restrict_to_classes(annotations, predictor.classes)
    return _PanopticLabels(annotations, image_indices, _build_label_map(predictor, annotations))


def score_model(
    predictor: Predictor,
    annotations: Annotations,
    read_panoptic: PanopticReader | None,
    strict: bool,
) -> DatasetEvaluation:
    """Compute box AP, and also mask AP and PQ if both the model and the labels support them.

    `read_panoptic` is called at most once, and only if the model predicts segments.
    """
    get_panoptic = cache(lambda: _load_panoptic_labels(predictor, read_panoptic))
    image_evaluations = []
    pq_statistics = []
    for index, detections in enumerate(predict_dataset(predictor, annotations)):
        image = annotations.images[index]
        evaluation = evaluate_image(annotations.get_ground_truth(index), detections, image.path)
        image_evaluations.append(evaluation)
        if detections.segments is None or (panoptic := get_panoptic()) is None:
            continue
        if (panoptic_index := panoptic.image_indices.get(image.content_hash)) is None:
            continue
        ground_truth = panoptic.annotations.get_ground_truth(panoptic_index)
        evaluation.true_segments = pair_labels_with_masks(ground_truth.labels, ground_truth.masks)
        class_count = len(panoptic.annotations.classes)
        pq_statistics.append(
            compute_image_pq_statistics(
                ground_truth, detections.segments, panoptic.label_map, class_count
            )
        )
    summary = summarize_evaluations(image_evaluations, annotations.classes, strict)
    if pq_statistics and (panoptic := get_panoptic()):
        classes = panoptic.annotations.classes
        stuff_classes = panoptic.annotations.stuff
        thing_labels = [label for label, name in enumerate(classes) if name not in stuff_classes]
        summary.metrics.update(compute_panoptic_quality(np.sum(pq_statistics, 0), thing_labels))
    return summary


def build_coco_results(
    annotations: Annotations, detections_by_image: Iterable[ImageDetections]
) -> list[dict]:
    """Return each image's 100 highest-scoring detections, in COCO's results format."""
    category_ids = annotations.get_category_ids()
    results = []
    pairs = zip(annotations.images, detections_by_image, strict=True)
    for index, (image, detections) in enumerate(pairs):
        ground_truth = annotations.get_ground_truth(index)
        records = to_coco_results(image.id, ground_truth, detections, category_ids)
        results += sorted(records, key=lambda record: -record["score"])[:COCO_MAX_DETECTIONS]
    return results


def write_submission(results: list[dict], path: Path) -> None:
    """Write the zip file that COCO's evaluation server accepts."""
    with (
        atomic_write(path, OutputType.SUBMISSION) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        archive.writestr(SUBMISSION_MEMBER, json.dumps(results))
