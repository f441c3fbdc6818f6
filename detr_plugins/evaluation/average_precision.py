"""COCO average precision, equal to pycocotools', with bootstrap resampling of the images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..structures.annotations import GroundTruth
from ..structures.boxes import xyxy_to_xywh
from ..structures.detections import ImageDetections
from ..structures.rle import encode_mask
from . import kernels

COCO_MAX_DETECTIONS = 100  # Per image and class.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
# In square pixels: all, small, medium, large.
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])


class Matches(NamedTuple):
    """The result of matching one image's detections to its ground truth."""

    scores: np.ndarray  # In descending order.
    labels: np.ndarray
    ranks: np.ndarray  # Among the image's detections of the same class.
    outcomes: np.ndarray  # (detections, area ranges, IoU thresholds)
    gt_labels: np.ndarray
    gt_counted: np.ndarray  # (objects, area ranges): False where an object is ignored.


def compute_max_detections(max_object_count: int) -> int:
    """Return the smallest positive multiple of COCO's 100 that is at least `max_object_count`."""
    return max(-(-max_object_count // COCO_MAX_DETECTIONS), 1) * COCO_MAX_DETECTIONS


def _is_out_of_range(areas: np.ndarray) -> np.ndarray:
    """Return an (area ranges, len(areas)) mask."""
    return (areas < AREA_RANGES[:, :1]) | (areas > AREA_RANGES[:, 1:])


def _rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Return the number of earlier entries that have the same label, for each entry."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def match_image(
    ground_truth: GroundTruth, detections: ImageDetections, use_masks: bool = False
) -> Matches:
    """Match by box IoU, or by mask IoU with `use_masks`."""
    order = np.argsort(-detections.scores, kind="stable")
    xywh_boxes = detections.xywh_boxes
    if ground_truth.is_repaired and not use_masks:  # Detections get the same repairs as labels.
        width_height = (ground_truth.size or (np.inf, np.inf))[::-1]
        clipped_boxes = detections.boxes.astype(float).clip(0, np.tile(width_height, 2))
        xywh_boxes = xyxy_to_xywh(clipped_boxes)
        order = order[(xywh_boxes[order, 2:] > 0).all(1)]
    regions: Any = xywh_boxes[order]
    gt_regions: Any = np.ascontiguousarray(ground_truth.xywh_boxes)
    areas = xywh_boxes[order, 2] * xywh_boxes[order, 3]
    if use_masks:
        assert detections.masks is not None and ground_truth.masks is not None and ground_truth.size
        regions = [detections.masks[index] for index in order]
        gt_regions = [encode_mask(mask, ground_truth.size) for mask in ground_truth.masks]
        areas = np.array([mask_utils.area(rle) for rle in regions], float)
    ious = mask_utils.iou(regions, gt_regions, ground_truth.crowd.astype(np.uint8))
    ious = np.array(ious, float, order="C").reshape(len(order), len(ground_truth.labels))

    labels = detections.labels[order].astype(int)
    gt_ignored = _is_out_of_range(ground_truth.areas) | ground_truth.crowd | ground_truth.ignored
    outcomes = kernels.match_detections(
        ious,
        labels,
        ground_truth.labels.astype(int),
        ground_truth.crowd.copy(),
        gt_ignored,
        _is_out_of_range(areas),
        IOU_THRESHOLDS,
    )
    ranks = _rank_within_class(labels)
    scores = detections.scores[order]
    return Matches(scores, labels, ranks, outcomes, ground_truth.labels, ~gt_ignored.T)


def _compute_nanmean(values: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else None


class APEvaluator:
    """Computes AP from the matches of all images.

    `max_detections` grows to fit the most crowded image. With `strict`, it is always COCO's 100.
    """

    def __init__(self, images: Sequence[Matches], classes: Sequence[str], strict: bool) -> None:
        self.classes = list(classes)
        self.image_count = len(images)
        detection_counts = [len(image.scores) for image in images]
        object_counts = [len(image.gt_labels) for image in images]
        required_detections = compute_max_detections(max(object_counts))
        self.max_detections = COCO_MAX_DETECTIONS if strict else required_detections
        self._matches = Matches(*map(np.concatenate, zip(*images, strict=True)))
        self._image_indices = np.repeat(np.arange(len(images)), detection_counts)
        self._gt_image_indices = np.repeat(np.arange(len(images)), object_counts)
        order = np.lexsort((-self._matches.scores, self._matches.labels))
        order = order[self._matches.ranks[order] < self.max_detections]
        class_ends = np.searchsorted(self._matches.labels[order], np.arange(1, len(classes) + 1))
        self._indices_by_class = np.split(order, class_ends)[:-1]

    def _compute_ap(self, area_index: int, image_weights: np.ndarray) -> np.ndarray:
        """Return (classes, samples, IoU thresholds) AP for (samples, images) `image_weights`."""
        matches = self._matches
        class_aps = []
        for label, indices in enumerate(self._indices_by_class):
            gt_mask = (matches.gt_labels == label) & matches.gt_counted[:, area_index]
            class_ap = kernels.compute_class_ap(
                np.ascontiguousarray(matches.outcomes[indices, area_index].T),
                self._image_indices[indices],
                self._gt_image_indices[gt_mask],
                image_weights,
                RECALL_THRESHOLDS,
            )
            class_aps.append(class_ap)
        return np.stack(class_aps)

    def compute_metrics(self) -> dict:
        """Return the metrics from 0 to 1, or None for a metric that has no ground-truth object."""
        image_weights = np.ones((1, self.image_count), np.int32)
        overall, small, medium, large = (
            self._compute_ap(area_index, image_weights)[:, 0]
            for area_index in range(len(AREA_RANGES))
        )
        return {
            "AP": _compute_nanmean(overall),
            "AP50": _compute_nanmean(overall[:, 0]),
            "AP75": _compute_nanmean(overall[:, 5]),
            "AP_small": _compute_nanmean(small),
            "AP_medium": _compute_nanmean(medium),
            "AP_large": _compute_nanmean(large),
            "AP_by_class": dict(zip(self.classes, map(_compute_nanmean, overall), strict=True)),
            "detection_cap": self.max_detections,
        }

    def compute_bootstrap_ap(self, sample_count: int, seed: int = 0) -> np.ndarray:
        """Return the AP of each bootstrap sample. One `seed` pairs the samples across models."""
        probabilities = np.full(self.image_count, 1 / self.image_count)
        random = np.random.RandomState(seed)
        image_weights = random.multinomial(self.image_count, probabilities, sample_count)
        class_aps = self._compute_ap(0, image_weights.astype(np.int32)).mean(2)
        return np.nansum(class_aps, 0) / np.maximum((~np.isnan(class_aps)).sum(0), 1)
