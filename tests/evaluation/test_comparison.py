from itertools import combinations

import cv2
import numpy as np
import PIL.Image
import pytest

from detr_plugins.evaluation.comparison import LEGEND, draw_comparison
from detr_plugins.evaluation.error_analysis import ErrorAnalysis
from detr_plugins.evaluation.scoring import evaluate_image, summarize_evaluations
from detr_plugins.structures.annotations import GroundTruth
from detr_plugins.structures.detections import ImageDetections

# Machado, Oliveira and Fernandes (2009), at severity 1. They apply to linear RGB.
DEFICIENCY_MATRICES = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def test_boxes_have_the_color_of_their_outcome(tmp_path):
    PIL.Image.new("RGB", (480, 480)).save(tmp_path / "black.png")
    boxes = np.array([[left, 100.0, 80, 200] for left in (10, 130, 250, 370)])
    ground_truth = GroundTruth(
        boxes[:3],
        np.zeros(3, int),
        np.full(3, 16_000.0),
        np.array([False, False, True]),
        None,
        (480, 480),
        is_repaired=False,
    )
    detections = ImageDetections.from_xywh(boxes, np.zeros(4, int), np.array([0.9, 0.1, 0.8, 0.7]))
    image = evaluate_image(ground_truth, detections, str(tmp_path / "black.png"))
    analysis = ErrorAnalysis(summarize_evaluations([image], ["a"], strict=False))
    row = np.asarray(draw_comparison(analysis, image, 0.5), int)[200]

    def get_outcomes(panel):
        palette = {**LEGEND, "absent": (0, 0, 0)}
        edges = [panel[left - 3 : left + 5].max(0) for left in boxes[:, 0].astype(int)]
        return [min(palette, key=lambda name: abs(edge - palette[name]).sum()) for edge in edges]

    ignored = "ignored, as in a crowd"
    assert get_outcomes(row[:480]) == ["true positive", "false negative (FN)", ignored, "absent"]
    assert get_outcomes(row[-480:]) == ["true positive", "absent", ignored, "false positive (FP)"]


@pytest.mark.parametrize("deficiency", DEFICIENCY_MATRICES)
def test_legend_colors_are_distinct_with_a_color_vision_deficiency(deficiency):
    linear_rgb = (np.array(list(LEGEND.values())) / 255) ** 2.2
    simulated = np.clip(linear_rgb @ np.transpose(DEFICIENCY_MATRICES[deficiency]), 0, 1)
    (lab_colors,) = cv2.cvtColor(simulated[None].astype(np.float32), cv2.COLOR_LRGB2Lab)
    distances = [np.linalg.norm(first - second) for first, second in combinations(lab_colors, 2)]
    assert min(distances) > 20  # About nine just-noticeable differences.
