"""Dynamic DETR has no reference implementation. Its modules' own tests compare each with one."""

import pytest

from detr_plugins import load_detector
from detr_plugins.inference.explanation import explain

from ..support.models import count_parameters
from ..support.runs import save_untrained_checkpoint


def test_parameter_count_is_near_the_published_count():
    assert count_parameters(load_detector("dynamic_detr_r50")) == pytest.approx(58e6, rel=0.15)


def test_explanation_points_lie_inside_their_reference_boxes(shapes, tmp_path, run_command):
    weights = save_untrained_checkpoint("dynamic_detr_r50", tmp_path)
    image_path = shapes / "val/00001.png"
    explanation = explain(load_detector(weights=weights), image_path, threshold=0)
    centers = explanation.references[:, None, :2]
    sizes = explanation.references[:, None, 2:]
    assert explanation.weights.sum((1, 2, 3)) == pytest.approx(1)
    assert (abs(explanation.points[:, 0, 0] - centers) <= sizes / 2).all()
    run_command("explain", image_path, "--weights", weights, "--out", tmp_path / "plots")
    assert list((tmp_path / "plots").iterdir())
