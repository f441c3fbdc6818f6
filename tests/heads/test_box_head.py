import pytest
import torch

from tools.toys import make_tiny_config

from ..support.models import build_model, build_tiny_model, make_batch


@pytest.mark.parametrize(("max_detections", "expected_count"), [(100, 20), (7, 7)])
@pytest.mark.parametrize("name", ["detr_r50", "deformable_detr_r50"])
def test_detection_count_is_limited_by_queries_and_max_per_img(
    name, max_detections, expected_count
):
    config = make_tiny_config(name, classes=1)
    config.model.transformer.num_queries = 20
    config.model.test_cfg.max_per_img = max_detections
    (sample,) = build_model(config).eval().test_step(make_batch([(64, 64)], [0]))
    assert len(sample.pred_instances) == expected_count


@torch.no_grad()
def test_coco_category_logits_map_to_contiguous_labels():
    model = build_tiny_model("deformable_detr_r50", classes=80).eval()
    # Category 12 is unused, and 13 is the stop sign.
    model.bbox_head.classifiers[0].bias[[12, 13]] = torch.tensor([30.0, 20.0])
    assert model.test_step(make_batch())[0].pred_instances.labels[0] == 11
