"""A model's detections in one image, in NumPy."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .boxes import compute_iou, xywh_to_xyxy, xyxy_to_xywh
from .rle import encode_dense_mask

INSTANCE_OFFSET = 1000  # A panoptic id is label + INSTANCE_OFFSET * instance, as in MMDetection.
DEFAULT_SCORE_THRESHOLD = 0.3
NMS_DISABLED = 1.0  # The IoU threshold that no pair of boxes exceeds.
_NMS_BLOCK_ROWS = 512  # A tiled image has too many detections for a whole IoU matrix.


class OutputOptions(NamedTuple):
    min_score: float = 0.0
    use_rle: bool = False  # Return masks as RLE instead of dense arrays.


class ImageDetections(NamedTuple):
    boxes: np.ndarray  # (n, 4) xyxy, in the original image's pixels.
    labels: np.ndarray
    scores: np.ndarray
    masks: Sequence[Any] | None = None  # Dense or RLE. Evaluation requires RLE.
    segments: np.ndarray | None = None  # (height, width) panoptic ids, and -1 for void.
    # The boxes as a COCO results file stores them. Evaluation needs them for the reason that
    # `Annotations` gives.
    stored_xywh_boxes: np.ndarray | None = None

    @classmethod
    def from_xywh(
        cls,
        xywh_boxes: np.ndarray,
        labels: np.ndarray,
        scores: np.ndarray,
        masks: Sequence[Any] | None = None,
    ) -> Self:
        return cls(xywh_to_xyxy(xywh_boxes), labels, scores, masks, stored_xywh_boxes=xywh_boxes)

    @property
    def xywh_boxes(self) -> np.ndarray:
        """The boxes in float64, for COCO's protocol and its results files."""
        if self.stored_xywh_boxes is None:
            return xyxy_to_xywh(self.boxes)
        return self.stored_xywh_boxes.astype(float)

    def select_by_index(self, indices: np.ndarray) -> Self:
        """Return the detections at `indices`, in that order."""
        stored_boxes = self.stored_xywh_boxes
        return self._replace(
            boxes=self.boxes[indices],
            labels=self.labels[indices],
            scores=self.scores[indices],
            masks=None if self.masks is None else [self.masks[index] for index in indices],
            stored_xywh_boxes=None if stored_boxes is None else stored_boxes[indices],
        )

    def encode_masks(self) -> Self:
        """Return the detections with each dense mask encoded as RLE."""
        if self.masks is None:
            return self
        rles = [mask if isinstance(mask, dict) else encode_dense_mask(mask) for mask in self.masks]
        return self._replace(masks=rles)

    def filter_by_score(self, min_score: float) -> Self:
        return self.select_by_index(np.flatnonzero(self.scores >= min_score))

    def compute_nms_indices(self, iou_threshold: float) -> np.ndarray:
        """Return the indices that class-agnostic NMS keeps, in ascending order."""
        if iou_threshold >= NMS_DISABLED or len(self.scores) < 2:
            return np.arange(len(self.scores))
        order = np.argsort(-self.scores, kind="stable")
        sorted_boxes = self.boxes[order]
        is_kept = np.ones(len(order), bool)
        for start in range(0, len(order), _NMS_BLOCK_ROWS):
            ious = compute_iou(sorted_boxes[start : start + _NMS_BLOCK_ROWS], sorted_boxes[start:])
            suppresses = np.triu(ious > iou_threshold, 1)
            for row in np.flatnonzero(suppresses.any(1)):
                if is_kept[start + row]:
                    is_kept[start:] &= ~suppresses[row]
        return np.sort(order[is_kept])

    def apply_nms(self, iou_threshold: float) -> Self:
        return self.select_by_index(self.compute_nms_indices(iou_threshold))


def apply_mask_probability(score: Any, probability_sum: Any, area: Any) -> Any:
    """Multiply `score` by the mean probability inside its mask. An empty mask gives 0.

    The arguments are NumPy values or tensors, so that every runtime uses this one formula.
    """
    return score * (probability_sum / (area + 1e-6))
