from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from detr_plugins.evaluation import label_errors
from detr_plugins.evaluation.label_errors import rank_label_errors
from detr_plugins.structures.boxes import compute_iou, xywh_to_xyxy
from detr_plugins.structures.detections import ImageDetections
from tools.benchmarks.label_noise import (
    ERROR_KINDS,
    compute_average_precision,
    compute_box_ap,
    inject_label_errors,
    make_synthetic_dataset,
    to_ranked_boxes,
)

NO_DETECTIONS = ImageDetections(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))


def rank_errors(annotations, detections, min_score=0.05):
    is_training_image = np.zeros(len(annotations.images), bool)
    return rank_label_errors(annotations, detections, is_training_image, min_score)


def add_detection(detections, image_index, box, label, score):
    boxes, labels, scores = detections[image_index][:3]
    detections[image_index] = ImageDetections(
        np.vstack([boxes, box]), np.append(labels, label), np.append(scores, score)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("class_count", [2, 40])
def test_injected_errors_rank_first_under_their_own_kind(seed, class_count):
    annotations, detections = make_synthetic_dataset(60, seed, class_count=class_count)
    corrupted, injected_errors = inject_label_errors(annotations, seed)
    errors = rank_errors(corrupted, detections)
    assert compute_box_ap(to_ranked_boxes(errors, corrupted), injected_errors) > 0.9
    for kind in ERROR_KINDS:
        actual = to_ranked_boxes([error for error in errors if error.kind == kind], corrupted)
        expected = [error for error in injected_errors if error.kind == kind]
        assert compute_box_ap(actual, expected) > 0.75, kind
    scores = [error.score for error in errors]
    assert scores == sorted(scores, reverse=True)
    assert 0.05 <= scores[-1] < scores[0] <= 1


def test_suggestions_restore_the_original_labels():
    annotations, detections = make_synthetic_dataset(60, seed=0)
    corrupted, injected_errors = inject_label_errors(annotations, seed=0)
    errors = [error for error in rank_errors(corrupted, detections, 0.5) if error.suggestion]
    assert len(errors) > len(injected_errors) / 2
    for error in errors:
        original = annotations.get_ground_truth(error.image_index)
        ious = compute_iou(error.suggestion.box[None], original.xyxy_boxes)[0]
        assert ious.max() > 0.7
        assert error.suggestion.label == original.labels[ious.argmax()]


def test_correct_labels_have_no_confident_error():
    annotations, detections = make_synthetic_dataset(60, seed=0)
    assert rank_errors(annotations, detections, min_score=0.5) == []


def test_a_loose_box_is_one_error_and_not_also_a_missing_object():
    annotations, detections = make_synthetic_dataset(30, seed=0)
    annotations.xywh_boxes[0, 2:] *= 1.7
    (error,) = rank_errors(annotations, detections, min_score=0.3)
    assert (error.kind, error.object_index) == ("loose", 0)


def test_a_missing_object_with_detections_of_two_classes_is_one_error():
    annotations, detections = make_synthetic_dataset(30, seed=0)
    annotations.images[3] = annotations.images[3]._replace(size=(540, 600))
    add_detection(detections, 3, [500, 500, 550, 550], label=1, score=0.9)
    add_detection(detections, 3, [501, 500, 550, 551], label=2, score=0.8)
    (error,) = rank_errors(annotations, detections, min_score=0.3)
    assert (error.kind, error.image_index, error.suggestion.label) == ("missing", 3, 1)
    assert error.suggestion.box.tolist() == [500, 500, 550, 540]  # Clipped to the image.


def test_a_duplicate_label_is_spurious():
    annotations, detections = make_synthetic_dataset(30, seed=0)
    annotations.xywh_boxes[1] = annotations.xywh_boxes[0]
    annotations.labels[1] = annotations.labels[0]
    errors = rank_errors(annotations, detections, min_score=0.3)
    duplicates = [error for error in errors if error.kind != "missing"]
    assert duplicates
    assert all(error.object_index in (0, 1) for error in duplicates)


def test_two_labeled_objects_of_different_classes_may_share_a_box():
    annotations, detections = make_synthetic_dataset(30, seed=0)
    annotations.xywh_boxes[1] = annotations.xywh_boxes[0]
    annotations.labels[1] = (annotations.labels[0] + 1) % 3
    detections[0].boxes[1] = detections[0].boxes[0]
    detections[0].labels[1] = annotations.labels[1]
    assert rank_errors(annotations, detections, min_score=0.3) == []


def test_ranking_adapts_to_a_model_with_low_scores():
    annotations, detections = make_synthetic_dataset(60, seed=0)
    corrupted, injected_errors = inject_label_errors(annotations, seed=0)
    detections = [image._replace(scores=image.scores / 5) for image in detections]
    errors = rank_errors(corrupted, detections)
    assert compute_box_ap(to_ranked_boxes(errors, corrupted), injected_errors) > 0.9


def test_labels_of_a_class_that_is_never_detected_rank_low():
    annotations, detections = make_synthetic_dataset(60, seed=0)
    for index, image in enumerate(detections):
        is_detected = np.tile(annotations.get_ground_truth(index).labels != 0, 4)
        detections[index] = image.select_by_index(np.flatnonzero(is_detected))
    assert rank_errors(annotations, detections, min_score=0.3) == []


def test_occluded_labels_rank_low_if_the_model_misses_most_of_them():
    annotations, detections = make_synthetic_dataset(40, seed=0)
    first_indices = np.arange(0, 320, 8)
    annotations.xywh_boxes[first_indices] = annotations.xywh_boxes[first_indices + 1] * [
        1,
        1,
        0.3,
        0.3,
    ]
    for index, image in enumerate(detections):
        is_detected = np.arange(32) % 8 != 0
        is_detected &= (np.arange(32) % 8 != 5) | (index > 0)  # Label 5 is not occluded.
        detections[index] = image.select_by_index(np.flatnonzero(is_detected))
    assert [error.object_index for error in rank_errors(annotations, detections, 0.3)] == [5]


def test_a_close_fit_on_training_images_does_not_make_other_boxes_loose():
    annotations, detections = make_synthetic_dataset(100, seed=0)
    is_training_image = np.arange(100) < 85
    rng = np.random.default_rng(0)
    for index in np.flatnonzero(~is_training_image):
        detections[index].boxes[:] += rng.normal(0, 4.5, detections[index].boxes.shape)
    separate = rank_label_errors(annotations, detections, is_training_image, 0.3)
    assert 3 * len(separate) < len(rank_errors(annotations, detections, 0.3))


@pytest.mark.parametrize("flag", ["crowd", "ignored"])
def test_crowds_and_ignored_labels_cause_no_error(flag):
    annotations, detections = make_synthetic_dataset(30, seed=0)
    annotations.labels[0] = (annotations.labels[0] + 1) % 3
    if flag == "crowd":  # It covers its object, at a low IoU.
        annotations.xywh_boxes[0, 2:] *= 3
    assert rank_errors(annotations, detections, min_score=0.3)
    flagged = replace(annotations, **{flag: np.arange(len(annotations.labels)) == 0})
    assert rank_errors(flagged, detections, min_score=0.3) == []
    assert all(error.object_index != 0 for error in rank_errors(flagged, detections, min_score=0))


def test_invalid_detections_are_dropped():
    annotations, detections = make_synthetic_dataset(5, seed=0)
    expected = [error.score for error in rank_errors(annotations, detections, 0)]
    add_detection(detections, 0, [np.nan, 0, 9, 9], label=0, score=0.9)
    add_detection(detections, 0, [9, 9, 9, 20], label=0, score=0.9)
    add_detection(detections, 0, [0, 0, 9, 9], label=0, score=np.nan)
    assert [error.score for error in rank_errors(annotations, detections, 0)] == expected


def test_no_detections_give_only_weak_spurious_errors():
    annotations, _ = make_synthetic_dataset(2, seed=0)
    errors = rank_errors(annotations, [NO_DETECTIONS] * 2, min_score=0)
    assert {error.kind for error in errors} == {"spurious"}
    assert errors[0].score < 0.2


def test_an_image_without_labels_has_every_object_missing():
    annotations, detections = make_synthetic_dataset(30, seed=0)
    unlabeled = annotations._select_objects(annotations.image_indices != 7)
    errors = rank_errors(unlabeled, detections)[:8]
    assert {(error.kind, error.image_index) for error in errors} == {("missing", 7)}
    boxes = np.array([error.suggestion.box for error in errors])
    expected = xywh_to_xyxy(annotations.get_ground_truth(7).xywh_boxes)
    assert (compute_iou(expected, boxes).max(1) > 0.7).all()


@pytest.mark.parametrize("seed", range(5))
def test_belief_propagation_equals_enumeration_on_a_chain(seed):
    """Belief propagation is exact on a graph without cycles."""
    object_indices = np.array([0, 0, 1, 1, 2, 2])
    candidate_indices = np.array([0, 1, 1, 2, 2, 3])
    weights = np.random.default_rng(seed).lognormal(0, 3, 6)
    matrix = np.zeros((3, 5))
    matrix[object_indices, candidate_indices] = weights
    matrix[:, 4] = 1  # Unmatched.
    expected = np.zeros((3, 5))
    for matching in set(permutations([0, 1, 2, 3, 4, 4, 4], 3)):
        expected[range(3), matching] += matrix[range(3), matching].prod()
    expected /= expected.sum(1, keepdims=True)
    pairs = label_errors._Pairs(object_indices, candidate_indices, None, None)
    actual = label_errors._compute_association_probabilities(pairs, weights, 3, 4)
    assert actual == pytest.approx(expected[object_indices, candidate_indices])


def test_benchmark_average_precision_counts_ties_and_unranked_errors():
    scores = np.array([0.9, 0.5, 0.5, 0.1])
    actual = compute_average_precision(scores, np.array([1, 1, 0, 1]), error_count=4)
    assert actual == pytest.approx((1 + 2 / 3 + 3 / 4) / 4)
