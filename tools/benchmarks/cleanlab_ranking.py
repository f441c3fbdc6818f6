"""cleanlab's ranking of label errors in object detection, over a grid of its settings."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from detr_plugins.structures.annotations import Annotations
from detr_plugins.structures.boxes import compute_iou
from detr_plugins.structures.detections import NMS_DISABLED, ImageDetections

from .label_noise import InjectedError, RankedBox, compute_box_ap, compute_image_ap

_NMS_THRESHOLDS = (0.5, NMS_DISABLED)
# Its defaults are 0.95 for missing objects and wrong classes, and 0.5 for loose boxes.
_SCORE_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.95)
_TEMPERATURES = (0.01, 0.1, 1)
# The weights of the three subtypes in an image's score. The first are its defaults.
_AGGREGATION_WEIGHTS = ((1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1))
_SUBTYPES = {
    "missing": ("compute_overlooked_box_scores", "high_probability_threshold"),
    "wrong_class": ("compute_swap_box_scores", "high_probability_threshold"),
    "loose": ("compute_badloc_box_scores", "low_probability_threshold"),
}


def _make_auxiliary_inputs(
    annotations: Annotations, detections: Sequence[ImageDetections]
) -> list[dict[str, Any]]:
    """Return cleanlab's `auxiliary_inputs`. It computes the same matrices in Python loops."""
    inputs = []
    for index, image_detections in enumerate(detections):
        ground_truth = annotations.get_ground_truth(index)
        label_boxes = ground_truth.xyxy_boxes
        assert ground_truth.size
        boxes = image_detections.boxes.clip(
            0, np.tile(ground_truth.size[::-1], 2)
        )  # As the audit does.
        ious = compute_iou(label_boxes, boxes)
        center_offsets = (label_boxes[:, None] - boxes).reshape(*ious.shape, 2, 2).mean(2)
        proximities = np.exp(-0.1 * np.linalg.norm(center_offsets, axis=-1))
        inputs.append({
            "pred_labels": image_detections.labels,
            "pred_label_probs": image_detections.scores.astype(float),
            "pred_bboxes": boxes,
            "lab_labels": ground_truth.labels,
            "lab_bboxes": label_boxes,
            "iou_matrix": ious,
            "similarity_matrix": 0.9 * ious + 0.1 * proximities,
        })  # fmt: skip
    similarities = np.concatenate([image["similarity_matrix"].ravel() for image in inputs])
    min_similarity = similarities[similarities > 0].min(initial=1)
    return [image | {"min_possible_similarity": min_similarity} for image in inputs]


def _to_ranked_boxes(
    qualities: Sequence[np.ndarray], inputs: Sequence[dict[str, Any]], is_label: bool
) -> list[RankedBox]:
    """Return the boxes whose quality is below 1. cleanlab gives 1 or NaN to all others."""
    key = "lab_bboxes" if is_label else "pred_bboxes"
    return [
        RankedBox(-image_qualities[index], image_index, inputs[image_index][key][index], is_label)
        for image_index, image_qualities in enumerate(qualities)
        for index in np.flatnonzero(image_qualities < 1)
    ]


def _score_settings(
    inputs: list[dict[str, Any]], errors: Sequence[InjectedError]
) -> Iterator[tuple[str, str, float]]:
    rank = import_module("cleanlab.object_detection.rank")
    box_qualities = {}
    image_qualities = {}
    ranked_boxes = {}
    for kind, threshold in product(_SUBTYPES, _SCORE_THRESHOLDS):
        function_name, threshold_name = _SUBTYPES[kind]
        arguments = {"auxiliary_inputs": inputs, threshold_name: threshold}
        qualities = getattr(rank, function_name)(**arguments)
        box_qualities[kind, threshold] = qualities
        for temperature in _TEMPERATURES:
            pooled = rank.pool_box_scores_per_image(qualities, temperature=temperature)
            image_qualities[kind, threshold, temperature] = pooled
        ranked_boxes[kind, threshold] = _to_ranked_boxes(qualities, inputs, kind != "missing")
        kind_errors = [error for error in errors if error.kind == kind]
        yield kind, f"{threshold=}", compute_box_ap(ranked_boxes[kind, threshold], kind_errors)

    for high, low in product(_SCORE_THRESHOLDS, repeat=2):
        label_qualities = list(
            map(np.minimum, box_qualities["wrong_class", high], box_qualities["loose", low])
        )
        ranking = ranked_boxes["missing", high] + _to_ranked_boxes(label_qualities, inputs, True)
        yield "boxes", f"{high=}, {low=}", compute_box_ap(ranking, errors)
        for temperature, weights in product(_TEMPERATURES, _AGGREGATION_WEIGHTS):
            subtype_qualities = [
                image_qualities[kind, threshold, temperature]
                for kind, threshold in zip(_SUBTYPES, (high, high, low), strict=True)
            ]
            image_scores = -np.dot(weights, np.log(np.add(subtype_qualities, 1e-100)))
            setting = f"{high=}, {low=}, {temperature=}, {weights=}"
            yield "images", setting, compute_image_ap(image_scores, errors)


def score_cleanlab(
    annotations: Annotations, detections: Sequence[ImageDetections], errors: Sequence[InjectedError]
) -> Iterator[tuple[str, str, float]]:
    """Yield a metric's name, a setting and the average precision, for every metric and setting."""
    for nms in _NMS_THRESHOLDS:
        kept = [
            image_detections.filter_by_score(min(_SCORE_THRESHOLDS)).apply_nms(nms)
            for image_detections in detections
        ]
        for metric, setting, ap in _score_settings(
            _make_auxiliary_inputs(annotations, kept), errors
        ):
            yield metric, f"{nms=}, {setting}", ap
