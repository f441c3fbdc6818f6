"""Inject known errors into labels, and measure how well a ranking finds them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_plugins.evaluation.label_errors import LabelError
from detr_plugins.structures.annotations import Annotations, ImageRecord
from detr_plugins.structures.boxes import compute_iou, xywh_to_xyxy, xyxy_to_xywh
from detr_plugins.structures.detections import ImageDetections

ERROR_KINDS = ("missing", "wrong_class", "loose", "spurious")
_LOOSE_IOU_RANGE = (0.3, 0.6)  # With the original box.
_MAX_SPURIOUS_IOU = 0.1  # With any original box.
_ATTEMPT_COUNT = 200


class InjectedError(NamedTuple):
    kind: str
    image_index: int
    box: np.ndarray  # xyxy: the corrupted label, or the deleted one.


class RankedBox(NamedTuple):
    score: float  # Higher is more suspect.
    image_index: int
    box: np.ndarray  # xyxy
    is_label: bool  # Otherwise it is a detection, reported as a missing object.


def _loosen_box(box: np.ndarray, max_xy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move each edge independently, until the IoU with `box` is in `_LOOSE_IOU_RANGE`."""
    size = np.tile(box[2:] - box[:2], 2)
    proposals = (box + size * rng.uniform(-0.45, 0.45, (_ATTEMPT_COUNT, 4))).clip(
        0, np.tile(max_xy, 2)
    )
    ious = compute_iou(proposals, box[None])[:, 0]
    return proposals[(ious > _LOOSE_IOU_RANGE[0]) & (ious < _LOOSE_IOU_RANGE[1])][0]


def _sample_background_box(
    size: np.ndarray, boxes: np.ndarray, max_xy: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return a box of `size` that avoids `boxes`, or None if no attempt finds one."""
    top_left = rng.uniform(0, 1, (_ATTEMPT_COUNT, 2)) * (max_xy - size)
    proposals = np.hstack([top_left, top_left + size])
    is_free = compute_iou(proposals, boxes).max(1, initial=0) < _MAX_SPURIOUS_IOU
    return proposals[is_free][0] if is_free.any() else None


def inject_label_errors(
    annotations: Annotations, seed: int, kinds: Collection[str] = ERROR_KINDS, rate: float = 0.05
) -> tuple[Annotations, list[InjectedError]]:
    """Corrupt the fraction `rate` of the labels in each of `kinds`. No label gets two errors."""
    rng = np.random.default_rng(seed)
    original_boxes = xywh_to_xyxy(annotations.xywh_boxes)
    object_count = len(original_boxes)
    class_count = len(annotations.classes)
    # An object is (image index, label, box), under its original index or a new one.
    objects = dict(
        enumerate(zip(annotations.image_indices, annotations.labels, original_boxes, strict=True))
    )
    selected_indices = rng.choice(object_count, (len(kinds), round(rate * object_count)), False)
    errors = []
    for kind, indices in zip(kinds, selected_indices, strict=True):
        for index in indices:
            image_index, label, box = objects[index]
            max_xy = np.array(annotations.images[image_index].size)[::-1]
            if kind == "missing":
                del objects[index]
            elif kind == "wrong_class":
                label = (label + rng.integers(1, class_count)) % class_count
                objects[index] = (image_index, label, box)
            elif kind == "loose":
                box = _loosen_box(box, max_xy, rng)
                objects[index] = (image_index, label, box)
            else:
                image_boxes = original_boxes[annotations.get_object_slice(image_index)]
                box = _sample_background_box(box[2:] - box[:2], image_boxes, max_xy, rng)
                if box is None:
                    continue
                objects[object_count + index] = (image_index, label, box)
            errors.append(InjectedError(kind, int(image_index), box))

    sorted_objects = sorted(objects.values(), key=lambda row: row[0])
    image_indices, labels, boxes = map(np.array, zip(*sorted_objects, strict=True))
    xywh_boxes = xyxy_to_xywh(boxes)
    corrupted = replace(
        annotations,
        image_indices=image_indices,
        labels=labels,
        xywh_boxes=xywh_boxes,
        areas=xywh_boxes[:, 2] * xywh_boxes[:, 3],
        crowd=np.zeros(len(labels), bool),
        ignored=np.zeros(len(labels), bool),
        masks=None,
    )
    return corrupted, errors


def to_ranked_boxes(errors: Iterable[LabelError], annotations: Annotations) -> list[RankedBox]:
    label_boxes = xywh_to_xyxy(annotations.xywh_boxes)
    ranked_boxes = []
    for error in errors:
        if error.object_index is None:
            assert error.suggestion
            box = error.suggestion.box
        else:
            box = label_boxes[error.object_index]
        is_label = error.object_index is not None
        ranked_boxes.append(RankedBox(error.score, error.image_index, box, is_label))
    return ranked_boxes


def compute_average_precision(scores: np.ndarray, is_hit: np.ndarray, error_count: int) -> float:
    """Return the area under the precision-recall curve. Tied scores share one precision."""
    _, tie_indices = np.unique(-scores, return_inverse=True)
    hit_counts = np.bincount(tie_indices, is_hit)
    precision = hit_counts.cumsum() / np.bincount(tie_indices).cumsum()
    return float(hit_counts @ precision / error_count)


def _is_hit(ranked: RankedBox, error: InjectedError) -> bool:
    if error.kind == "missing":
        return not ranked.is_label and compute_iou(ranked.box[None], error.box[None]).item() >= 0.5
    return ranked.is_label and abs(ranked.box - error.box).max() < 1e-6


def compute_box_ap(ranked_boxes: Iterable[RankedBox], errors: Sequence[InjectedError]) -> float:
    """Count each error once, at the best rank of its label or of a box on the deleted object."""
    remaining_errors: dict[int, dict[int, InjectedError]] = defaultdict(dict)
    for index, error in enumerate(errors):
        remaining_errors[error.image_index][index] = error
    ranking = sorted(ranked_boxes, key=lambda ranked: -ranked.score)
    is_hit = np.zeros(len(ranking))
    for rank, ranked in enumerate(ranking):
        image_errors = remaining_errors[ranked.image_index]
        for index, error in image_errors.items():
            if _is_hit(ranked, error):
                is_hit[rank] = 1
                del image_errors[index]
                break
    scores = np.array([ranked.score for ranked in ranking])
    return compute_average_precision(scores, is_hit, len(errors))


def compute_image_ap(image_scores: np.ndarray, errors: Sequence[InjectedError]) -> float:
    """Return the average precision of finding the images that have any error."""
    has_error = np.isin(np.arange(len(image_scores)), [error.image_index for error in errors])
    return compute_average_precision(image_scores, has_error, int(has_error.sum()))


def make_synthetic_dataset(
    image_count: int, seed: int, object_count: int = 8, class_count: int = 3
) -> tuple[Annotations, list[ImageDetections]]:
    """Return correct labels, and four detections of each object: one good, and three weak ones."""
    rng = np.random.default_rng(seed)
    shape = (image_count, object_count)
    column_count = int(np.ceil(np.sqrt(2 * object_count)))  # Half of the grid's cells stay empty.
    cells = rng.random((image_count, column_count**2)).argsort(1)[:, :object_count]
    top_left = 100 * np.stack(np.divmod(cells, column_count), -1) + rng.uniform(5, 30, (*shape, 2))
    sizes = rng.uniform(30, 70, (*shape, 2))
    boxes = np.concatenate([top_left, top_left + sizes], -1)
    labels = rng.integers(class_count, size=shape)
    total_count = labels.size
    annotations = Annotations(
        Path("synthetic"),
        classes=[f"class {label}" for label in range(class_count)],
        category_labels={label: label for label in range(class_count)},
        placeholders=set(),
        stuff=set(),
        images=[
            ImageRecord(index, f"{index}.jpg", (100 * column_count, 100 * column_count))
            for index in range(image_count)
        ],
        image_indices=np.repeat(np.arange(image_count), object_count),
        labels=labels.ravel(),
        xywh_boxes=xyxy_to_xywh(boxes.reshape(-1, 4)),
        areas=sizes.prod(-1).ravel(),
        crowd=np.zeros(total_count, bool),
        ignored=np.zeros(total_count, bool),
        masks=None,
    )
    is_good = np.arange(4 * object_count) < object_count
    detection_shape = (image_count, len(is_good))
    noise = rng.normal(0, np.where(is_good, 1.5, 12)[:, None], (*detection_shape, 4))
    detection_boxes = (np.tile(boxes, (1, 4, 1)) + noise).astype(np.float32)
    random_labels = rng.integers(class_count, size=detection_shape)
    detection_labels = np.where(is_good, np.tile(labels, 4), random_labels)
    scores = rng.beta(np.where(is_good, 8, 1), np.where(is_good, 2, 12), detection_shape)
    return annotations, list(map(ImageDetections, detection_boxes, detection_labels, scores))
