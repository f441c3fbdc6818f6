"""Loading weights into a model with other classes."""

import pytest
import torch
from torch.testing import assert_close

from detr_plugins import load_weights
from tools.toys import make_tiny_config

from ..support.checkpoints import save_weights
from ..support.models import build_model, build_tiny_model, make_batch, perturb_weights


@pytest.mark.parametrize("name", ["detr_r50", "dino_r50", "deformable_detr_r50_two_stage"])
def test_class_with_the_same_name_keeps_its_weights(name, tmp_path, log_messages):
    source = build_tiny_model(name)
    target = build_model(make_tiny_config(name, classes=2), seed=5)
    initial_weight = target.bbox_head.classifiers[0].weight.clone()
    path = save_weights(source, tmp_path / "w.pth", ["cat", "dog", "bird"])
    report = load_weights(target, path, ["Bird", "fish"])

    source_weight = source.bbox_head.classifiers[0].weight
    target_weight = target.bbox_head.classifiers[0].weight
    is_softmax = target.bbox_head.scoring == "softmax"
    expected_new_weight = source_weight[:3].mean(0) if is_softmax else initial_weight[1]
    assert target_weight[0].equal(source_weight[2])
    assert target_weight[1].allclose(expected_new_weight)
    assert not report.new
    assert "3 classes became 2, of which 1 kept" in log_messages[-1]


def test_report_uses_the_singular_for_one_class(tmp_path):
    path = save_weights(build_tiny_model("detr_r50", classes=1), tmp_path / "w.pth", ["cat"])
    report = load_weights(build_tiny_model("detr_r50"), path, ["a", "b", "c"])
    assert "1 class became 3" in str(report)


@torch.no_grad()
def test_remapping_identical_classes_preserves_the_no_object_probability(tmp_path):
    source = build_tiny_model("detr_r50")
    target = build_model(make_tiny_config("detr_r50", classes=2), seed=5)
    source_classifier = source.bbox_head.classifiers[0]
    target_classifier = target.bbox_head.classifiers[0]
    source_classifier.weight[:3] = source_classifier.weight[0].clone()
    source_classifier.bias[:3] = source_classifier.bias[0].clone()
    load_weights(target, save_weights(source, tmp_path / "w.pth", ["a", "b", "c"]), ["x", "y"])
    features = torch.randn(20, source_classifier.in_features)
    expected = source_classifier(features).softmax(1)[:, -1]
    assert_close(target_classifier(features).softmax(1)[:, -1], expected)


@torch.no_grad()
def test_80_logit_head_gives_the_same_detections_in_a_91_logit_model(tmp_path):
    config = make_tiny_config("detr_r50", classes=80)
    target = build_model(config, seed=5).eval()
    config.model.bbox_head.coco_rows = False
    source = perturb_weights(build_model(config)).eval()
    load_weights(target, save_weights(source, tmp_path / "w.pth"))
    expected = source.test_step(make_batch())[0].pred_instances
    actual = target.test_step(make_batch())[0].pred_instances
    assert_close((actual.scores, actual.labels), (expected.scores, expected.labels))
