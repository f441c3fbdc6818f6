"""The inner loops of COCO evaluation, compiled with Numba."""

import numpy as np

from ..jit import jit

# The outcome of a detection.
IGNORED = -1
FALSE_POSITIVE = 0
TRUE_POSITIVE = 1


@jit()
def match_detections(ious, labels, gt_labels, gt_crowd, gt_ignored, out_of_range, iou_thresholds):
    """Match one image greedily, and return (detections, area ranges, IoU thresholds) outcomes.

    Detections are sorted by descending score. `gt_ignored` is (area ranges, objects): the objects
    that a range does not count. `out_of_range` is (area ranges, detections).
    """
    outcomes = np.empty((len(labels), len(out_of_range), len(iou_thresholds)), np.int8)
    for area_index in range(len(out_of_range)):
        for threshold_index in range(len(iou_thresholds)):
            gt_matched = np.zeros(len(gt_labels), np.bool_)
            for index in range(len(labels)):
                outcome = IGNORED if out_of_range[area_index, index] else FALSE_POSITIVE
                for ignored in (False, True):  # An ignored object matches only if no other does.
                    best_index = -1
                    best_iou = iou_thresholds[threshold_index]
                    for gt_index in range(len(gt_labels)):
                        is_available = gt_crowd[gt_index] or not gt_matched[gt_index]
                        is_candidate = (
                            gt_labels[gt_index] == labels[index]
                            and gt_ignored[area_index, gt_index] == ignored
                        )
                        if is_available and is_candidate and ious[index, gt_index] >= best_iou:
                            best_index = gt_index
                            best_iou = ious[index, gt_index]
                    if best_index >= 0:
                        gt_matched[best_index] = True
                        outcome = IGNORED if ignored else TRUE_POSITIVE
                        break
                outcomes[index, area_index, threshold_index] = outcome
    return outcomes


@jit(nogil=True)
def compute_class_ap(outcomes, image_indices, gt_image_indices, image_weights, recall_thresholds):
    """Return one class's (samples, IoU thresholds) AP, or NaN for a sample without objects.

    `outcomes` is (IoU thresholds, detections), by descending score. `image_indices` has the image
    of each detection, and `gt_image_indices` that of each object. `image_weights` is
    (samples, images): how many times a bootstrap sample contains each image.
    """
    ap = np.full((len(image_weights), len(outcomes)), np.nan)
    recall = np.empty(len(image_indices))
    precision = np.empty(len(image_indices))
    for sample_index in range(len(image_weights)):
        gt_count = image_weights[sample_index][gt_image_indices].sum()
        weights = image_weights[sample_index][image_indices]
        for threshold_index in range(len(outcomes) if gt_count else 0):
            true_positive_count = detection_count = point_count = 0
            for index in range(len(image_indices)):
                outcome = outcomes[threshold_index, index]
                detection_count += weights[index] * (outcome != IGNORED)
                if outcome == TRUE_POSITIVE and weights[index]:
                    true_positive_count += weights[index]
                    recall[point_count] = true_positive_count / gt_count
                    precision[point_count] = true_positive_count / detection_count
                    point_count += 1
            max_precision = precision_sum = 0.0
            for recall_index in range(len(recall_thresholds) - 1, -1, -1):
                while point_count and recall[point_count - 1] >= recall_thresholds[recall_index]:
                    point_count -= 1
                    max_precision = max(max_precision, precision[point_count])
                precision_sum += max_precision
            ap[sample_index, threshold_index] = precision_sum / len(recall_thresholds)
    return ap
