import numpy as np
import pytest
import torch
from torchvision.ops import nms

from detr_plugins.evaluation.error_analysis import BACKGROUND, ErrorAnalysis
from detr_plugins.evaluation.scoring import summarize_evaluations
from detr_plugins.structures.boxes import xywh_to_xyxy
from detr_plugins.structures.detections import ImageDetections

from .examples import make_image_evaluation

CLASS_NAMES = ["a", "b"]


def test_threshold_and_confusion_counts_of_worked_example():
    objects = [(0, 0), (1, 20), (0, 40), (1, 60)]
    detections = [(0, 0, 0.9), (0, 20, 0.8), (0, 41, 0.6), (0, 1, 0.3), (1, 80, 0.2), (1, 90, 0.1)]
    images = [make_image_evaluation(objects, detections), make_image_evaluation([], [])]
    analysis = ErrorAnalysis(summarize_evaluations(images, CLASS_NAMES, strict=False))
    assert analysis.best_threshold == pytest.approx(0.45)  # F1 is 0.4, 0.33, 0.57, 0.5, ...
    assert analysis.confusion_counts == {(0, 0): 2, (1, 0): 1, (1, BACKGROUND): 1}
    assert analysis.image_errors[0].false_negatives.tolist() == [1, 3]
    assert analysis.image_errors[0].false_positives.tolist() == [1]


@pytest.mark.parametrize(
    ("objects", "detections", "expected_nms", "expected_threshold"),
    [
        # Duplicates of either class have an IoU of 0.82, and score above a true positive.
        ([(0, 0), (0, 40)], [(0, 0, 0.9), (0, 1, 0.8), (1, 1, 0.7), (0, 40, 0.6)], 0.8, 0.57),
        # Two distinct objects have that IoU.
        ([(0, 0), (0, 1)], [(0, 0, 0.9), (0, 1, 0.8), (0, 40, 0.2)], None, 0.5),
        # The score threshold alone removes the duplicate.
        ([(0, 0)], [(0, 0, 0.9), (0, 1, 0.7)], None, 0.8),
        # Only duplicates with an IoU above the two objects' 0.67 are suppressed.
        ([(0, 0), (0, 2)], [(0, 0, 0.9), (1, 0, 0.8), (0, 2, 0.7), (0, 40, 0.1)], 0.9, 0.4),
    ],
)
def test_nms_is_selected_with_threshold_and_does_not_change_ap(
    objects, detections, expected_nms, expected_threshold
):
    images = [make_image_evaluation(objects, detections)]
    analysis = ErrorAnalysis(summarize_evaluations(images, CLASS_NAMES, strict=False))
    assert analysis.best_nms == expected_nms
    assert analysis.best_threshold == pytest.approx(expected_threshold)
    assert analysis.confusion_counts == {(0, 0): len(objects)}
    assert analysis.metrics == summarize_evaluations(images, CLASS_NAMES, strict=False).metrics
    assert len(images[0].detections.scores) == len(detections)


def test_nms_equals_torchvision():
    for seed in range(20):
        random = np.random.default_rng(seed)
        boxes = random.uniform((0, 0, 9, 9), (20, 20, 20, 20), (40, 4))
        scores = random.random(40)
        iou_threshold = random.uniform(0.2, 0.9)
        detections = ImageDetections.from_xywh(boxes, np.arange(40), scores)
        expected = nms(torch.tensor(xywh_to_xyxy(boxes)), torch.tensor(scores), iou_threshold)
        assert detections.apply_nms(iou_threshold).labels.tolist() == sorted(expected.tolist())
