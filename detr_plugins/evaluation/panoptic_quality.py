"""Panoptic quality: the mean IoU of matched segments, times their F1 score."""

from collections.abc import Sequence

import numpy as np

from ..image.decode import read_segment_ids
from ..structures.annotations import GroundTruth
from ..structures.detections import INSTANCE_OFFSET

VOID = -1


def compute_pq_statistics(
    gt_index_map: np.ndarray,
    gt_labels: np.ndarray,
    gt_crowd: np.ndarray,
    index_map: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
) -> np.ndarray:
    """Return (num_classes, 4): the IoU sum, true positives, false positives and false negatives.

    `gt_index_map` and `index_map` hold each pixel's index into `gt_labels` and `labels`, or `VOID`.
    """
    shape = len(gt_labels) + 1, len(labels) + 1  # Row 0 and column 0 are void.
    pair_indices = (gt_index_map.ravel() + 1) * shape[1] + index_map.ravel() + 1
    pixel_counts = np.bincount(pair_indices, minlength=shape[0] * shape[1]).reshape(shape)
    intersections = pixel_counts[1:, 1:]
    void_areas = pixel_counts[0, 1:]
    gt_areas = pixel_counts[1:].sum(1)
    areas = pixel_counts[:, 1:].sum(0)
    ious = intersections / np.maximum(gt_areas[:, None] + areas - void_areas - intersections, 1)
    is_same_class = gt_labels[:, None] == labels
    is_match = is_same_class & (ious > 0.5) & ~gt_crowd[:, None]
    # A segment that lies mostly on void, or on a crowd of its class, is not a false positive.
    crowd_areas = (intersections * (is_same_class & gt_crowd[:, None])).sum(0)
    is_ignored = void_areas + crowd_areas > areas / 2
    columns = [
        np.bincount(gt_labels, (ious * is_match).sum(1), num_classes),
        np.bincount(gt_labels, is_match.any(1), num_classes),
        np.bincount(labels, ~is_match.any(0) & ~is_ignored, num_classes),
        np.bincount(gt_labels, ~is_match.any(1) & ~gt_crowd, num_classes),
    ]
    return np.stack(columns, 1)


def _to_index_map(id_map: np.ndarray, segment_ids: Sequence[int]) -> np.ndarray:
    """Return each pixel's index into `segment_ids`, or `VOID`."""
    unique_ids, inverse = np.unique(id_map, return_inverse=True)
    index_by_id = {segment_id: index for index, segment_id in enumerate(segment_ids)}
    return np.array([index_by_id.get(segment_id, VOID) for segment_id in unique_ids])[inverse]


def compute_image_pq_statistics(
    ground_truth: GroundTruth, segment_map: np.ndarray, label_mapping: np.ndarray, num_classes: int
) -> np.ndarray:
    """Return `compute_pq_statistics` for a `segment_map` of label + `INSTANCE_OFFSET` * instance.

    `label_mapping` maps each predicted label to a ground-truth label, or to `VOID`.
    """
    gt_label_by_label = dict(enumerate(label_mapping.tolist()))
    segment_ids = [
        segment_id
        for segment_id in np.unique(segment_map)
        if gt_label_by_label.get(segment_id % INSTANCE_OFFSET, VOID) != VOID
    ]
    gt_segments = ground_truth.masks or []
    gt_id_map = np.zeros_like(segment_map)
    if gt_segments:
        gt_id_map = read_segment_ids(gt_segments[0].png, gt_segments[0].orientation)
    return compute_pq_statistics(
        _to_index_map(gt_id_map, [segment.id for segment in gt_segments]),
        ground_truth.labels,
        ground_truth.crowd,
        _to_index_map(segment_map, segment_ids),
        label_mapping[np.array(segment_ids, int) % INSTANCE_OFFSET],
        num_classes,
    )


def compute_panoptic_quality(
    statistics: np.ndarray, thing_labels: Sequence[int]
) -> dict[str, float]:
    """Return PQ, SQ and RQ from 0 to 1, averaged over the classes that occur or were predicted."""
    iou_sums, true_positives, false_positives, false_negatives = statistics.T
    denominators = true_positives + (false_positives + false_negatives) / 2
    class_metrics = {
        "PQ": iou_sums / np.maximum(denominators, 0.5),
        "SQ": iou_sums / np.maximum(true_positives, 1),
        "RQ": true_positives / np.maximum(denominators, 0.5),
    }
    is_thing = np.isin(np.arange(len(statistics)), thing_labels)
    is_present = denominators > 0
    class_masks = {"": is_present, "_th": is_present & is_thing, "_st": is_present & ~is_thing}
    return {
        name + suffix: float(values[class_mask].mean()) if class_mask.any() else 0.0
        for suffix, class_mask in class_masks.items()
        for name, values in class_metrics.items()
    }
