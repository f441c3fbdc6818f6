"""False positives, false negatives and the thresholds with the best F1, at an IoU of 0.5."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..structures.detections import DEFAULT_SCORE_THRESHOLD, NMS_DISABLED
from . import kernels
from .average_precision import match_image
from .scoring import DatasetEvaluation, ImageEvaluation

BACKGROUND = -1  # In a label pair: no object, or no detection.
_UNMATCHED = -1
_MATCH_IOU = 0.5
_NMS_CANDIDATES = (NMS_DISABLED, 0.9, 0.8, 0.7, 0.6, 0.5)
_MAX_NMS_SEARCH_IMAGES = 1000


class ImageErrors(NamedTuple):
    """One image's errors at a score threshold."""

    label_pairs: list[tuple[int, int]]  # The true and predicted label of each object and detection.
    false_negatives: np.ndarray  # Indices of objects.
    false_positives: np.ndarray  # Indices of detections.
    true_positives: np.ndarray  # Indices of detections.


def find_image_errors(image: ImageEvaluation, score_threshold: float) -> ImageErrors:
    """Match greedily by descending score: first within each class, and then across classes."""
    ground_truth = image.ground_truth
    detections = image.detections
    order = np.argsort(-detections.scores, kind="stable")
    order = order[detections.scores[order] >= score_threshold]
    gt_crowd = ground_truth.crowd.astype(np.uint8)
    ious = mask_utils.iou(detections.xywh_boxes[order], ground_truth.xywh_boxes, gt_crowd)
    ious = np.reshape(ious, (len(order), len(ground_truth.labels)))
    labels = detections.labels[order].astype(int)
    is_same_class = labels[:, None] == ground_truth.labels
    gt_ignored = ground_truth.crowd | ground_truth.ignored
    gt_available = ~gt_ignored
    gt_indices = np.full(len(order), _UNMATCHED)
    for candidate_ious in (ious * is_same_class, ious):
        has_candidate = (candidate_ious >= _MATCH_IOU).any(1)
        for index in np.flatnonzero((gt_indices == _UNMATCHED) & has_candidate):
            gt_index = np.argmax(candidate_ious[index] * gt_available)
            if gt_available[gt_index] and candidate_ious[index, gt_index] >= _MATCH_IOU:
                gt_indices[index] = gt_index
                gt_available[gt_index] = False

    overlaps_ignored = ((ious >= _MATCH_IOU) & is_same_class & gt_ignored).any(1)
    is_counted = (gt_indices != _UNMATCHED) | ~overlaps_ignored
    gt_labels = np.append(ground_truth.labels, BACKGROUND)[gt_indices]
    pairs = list(zip(gt_labels[is_counted].tolist(), labels[is_counted].tolist(), strict=True))
    pairs += [(label, BACKGROUND) for label in ground_truth.labels[gt_available].tolist()]
    is_correct = gt_labels == labels
    false_negatives = np.setdiff1d(np.flatnonzero(~gt_ignored), gt_indices[is_correct])
    return ImageErrors(pairs, false_negatives, order[is_counted & ~is_correct], order[is_correct])


class PrecisionRecallCurve(NamedTuple):
    """Descending scores, with the precision and recall at each score as the threshold."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def from_images(cls, images: Sequence[ImageEvaluation]) -> "PrecisionRecallCurve":
        scores = np.concatenate([image.box_matches.scores for image in images])
        outcomes = np.concatenate([image.box_matches.outcomes[:, 0, 0] for image in images])
        object_count = sum(image.box_matches.gt_counted[:, 0].sum() for image in images)
        order = np.argsort(-scores, kind="stable")
        order = order[outcomes[order] != kernels.IGNORED]
        scores = scores[order]
        ends = np.flatnonzero(np.diff(scores, append=-1))  # No threshold separates equal scores.
        true_positives = np.cumsum(outcomes[order] == kernels.TRUE_POSITIVE)[ends]
        return cls(scores[ends], true_positives / (ends + 1), true_positives / max(object_count, 1))

    def find_best_f1(self) -> tuple[float, float | None]:
        """Return the highest F1 and its threshold, which is halfway to the next lower score.

        The threshold is None if there is no true positive.
        """
        if not self.recall.any():
            return 0.0, None
        f1 = 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)
        index = int(np.argmax(f1))
        scores = np.append(self.scores, 0.9 * self.scores[-1])  # Rounding must not drop the last.
        return float(f1[index]), float(scores[index : index + 2].mean())


def _apply_nms(
    image: ImageEvaluation, iou_threshold: float, min_score: float = 0.0
) -> ImageEvaluation:
    """Apply NMS to the detections with at least `min_score`, and keep all the others."""
    detections = image.detections
    candidates = np.flatnonzero(detections.scores >= min_score)
    kept = detections.select_by_index(candidates).compute_nms_indices(iou_threshold)
    suppressed = np.delete(candidates, kept)
    if not len(suppressed):
        return image
    remaining = detections.select_by_index(np.delete(np.arange(len(detections.scores)), suppressed))
    box_matches = match_image(image.ground_truth, remaining)
    return replace(image, detections=remaining, box_matches=box_matches)


class ErrorAnalysis:
    """Describes the output of `predict`, after thresholding and NMS. `metrics` is before both."""

    def __init__(
        self, evaluation: DatasetEvaluation, pixel_range: Sequence[float] | None = None
    ) -> None:
        self.metrics = evaluation.metrics
        self.classes = evaluation.box_evaluator.classes
        self.pixel_range = pixel_range
        self._images_before_nms = evaluation.images

    @cached_property
    def _best_thresholds(self) -> tuple[float | None, float]:
        """The score and NMS thresholds with the highest F1 together. A tie suppresses less."""
        all_images = self._images_before_nms
        _, threshold_without_nms = PrecisionRecallCurve.from_images(all_images).find_best_f1()
        if threshold_without_nms is None:
            return None, NMS_DISABLED
        # Most detections score far too low to affect F1, and would take most of the NMS time.
        min_score = threshold_without_nms / 2

        def find_best_f1(
            images: Sequence[ImageEvaluation], iou_threshold: float
        ) -> tuple[float, float | None]:
            images = [_apply_nms(image, iou_threshold, min_score) for image in images]
            return PrecisionRecallCurve.from_images(images).find_best_f1()

        subset = all_images[:: math.ceil(len(all_images) / _MAX_NMS_SEARCH_IMAGES)]
        iou_threshold = max(_NMS_CANDIDATES, key=lambda iou: round(find_best_f1(subset, iou)[0], 9))
        _, score_threshold = find_best_f1(all_images, iou_threshold)
        return score_threshold, iou_threshold

    @property
    def best_threshold(self) -> float | None:
        """The score threshold with the highest F1, or None if there is no true positive."""
        score_threshold, _ = self._best_thresholds
        return score_threshold

    @property
    def best_nms(self) -> float | None:
        """The NMS IoU threshold with the highest F1, or None if NMS does not help."""
        _, iou_threshold = self._best_thresholds
        return None if iou_threshold == NMS_DISABLED else iou_threshold

    @property
    def threshold(self) -> float:
        return DEFAULT_SCORE_THRESHOLD if self.best_threshold is None else self.best_threshold

    @cached_property
    def images(self) -> list[ImageEvaluation]:
        """The images' evaluations after NMS at `best_nms`."""
        _, iou_threshold = self._best_thresholds
        return [_apply_nms(image, iou_threshold) for image in self._images_before_nms]

    @cached_property
    def precision_recall_curve(self) -> PrecisionRecallCurve:
        return PrecisionRecallCurve.from_images(self.images)

    @cached_property
    def image_errors(self) -> list[ImageErrors]:
        return [find_image_errors(image, self.threshold) for image in self.images]

    @cached_property
    def confusion_counts(self) -> Counter[tuple[int, int]]:
        """The confusion matrix, by true and predicted label."""
        return Counter(pair for errors in self.image_errors for pair in errors.label_pairs)
