import numpy as np
import pytest

from detr_plugins.evaluation.panoptic_quality import (
    VOID,
    compute_panoptic_quality,
    compute_pq_statistics,
)


def test_panoptic_quality_of_worked_example():
    # Ground truth: a thing (6 pixels), an undetected thing (2), stuff (4), a crowd (3), void (5).
    gt_index_map = np.array([0] * 6 + [1] * 2 + [2] * 4 + [3] * 3 + [VOID] * 5)
    gt_labels = np.array([0, 0, 1, 0])
    gt_crowd = np.array([0, 0, 0, 1], bool)
    # Predicted: the thing at IoU 4/6; a false positive; the stuff, extending into void; one
    # segment on the crowd and one on void, both ignored.
    index_map = np.array([0] * 4 + [1] * 3 + [VOID] + [2] * 4 + [3] * 3 + [2] * 2 + [4] * 3)
    labels = np.array([0, 0, 1, 0, 0])
    statistics = compute_pq_statistics(gt_index_map, gt_labels, gt_crowd, index_map, labels, 3)
    assert statistics == pytest.approx(np.array([[2 / 3, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]))
    metrics = compute_panoptic_quality(statistics, thing_labels=[0, 2])
    expected = {"PQ_th": 1 / 3, "SQ_th": 2 / 3, "RQ_th": 1 / 2, "PQ_st": 1, "PQ": 2 / 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def compute_reference_pq(gt_index_map, gt_labels, gt_crowd, index_map, labels, label):
    """Return the PQ of class `label` by the definition of Kirillov et al., on sets of pixels."""

    def get_pixels(pixel_map, index):
        return set(np.flatnonzero(pixel_map == index))

    void = get_pixels(gt_index_map, VOID)
    gt_indices = np.flatnonzero(gt_labels == label)
    objects = [get_pixels(gt_index_map, index) for index in gt_indices if not gt_crowd[index]]
    crowds = [get_pixels(gt_index_map, index) for index in gt_indices if gt_crowd[index]]
    ignored = void.union(*crowds)
    matched_ious = []
    false_positive_count = 0
    for index in np.flatnonzero(labels == label):
        segment = get_pixels(index_map, index)
        ious = [len(segment & target) / len((segment - void) | target) for target in objects]
        if max(ious, default=0) > 0.5:
            matched_ious.append(max(ious))
        elif len(segment & ignored) <= len(segment) / 2:
            false_positive_count += 1
    false_negative_count = len(objects) - len(matched_ious)
    denominator = len(matched_ious) + (false_positive_count + false_negative_count) / 2
    return sum(matched_ious) / denominator if denominator else None


@pytest.mark.parametrize("seed", range(10))
def test_panoptic_quality_equals_reference(seed):
    random = np.random.default_rng(seed)
    gt_index_map = np.repeat(np.arange(VOID, 9), random.integers(5, 40, 10))
    gt_labels = random.integers(3, size=9)
    gt_crowd = random.random(9) < 0.2
    index_map = np.roll(gt_index_map, random.integers(2, 10))
    labels = np.where(random.random(9) < 0.8, gt_labels, 0)
    inputs = gt_index_map, gt_labels, gt_crowd, index_map, labels
    class_pqs = [compute_reference_pq(*inputs, label) for label in range(3)]
    actual = compute_panoptic_quality(compute_pq_statistics(*inputs, 3), [0, 1, 2])["PQ"]
    assert actual == pytest.approx(np.mean([pq for pq in class_pqs if pq is not None]))
