import pytest
import torch
from torch.testing import assert_close

from detr_plugins.ops.boxes import cxcywh_to_xyxy

from ..support.models import (
    VARIANTS,
    build_tiny_model,
    build_with_overrides,
    compute_losses,
    get_gradients,
    make_batch,
)


@pytest.mark.parametrize("name", [*VARIANTS, "detr_dpt_small"])
@torch.no_grad()
def test_detections_are_independent_of_other_images_in_the_batch(name):
    model = build_tiny_model(name).eval()
    batch = make_batch([(70, 90), (128, 160), (70, 90)], (0, 0, 0))
    actual = model.test_step(batch)[0].pred_instances
    expected = model.test_step({key: values[:1] for key, values in batch.items()})[0].pred_instances
    assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    assert torch.cdist(actual.bboxes, expected.bboxes, p=1).amin(1).max() < 1e-2


@pytest.mark.parametrize("name", ["deformable_detr_r50_two_stage", "dino_r50"])
def test_image_with_fewer_tokens_than_queries_trains_and_predicts(name):
    model = build_with_overrides(name, {"transformer.num_queries": 300})
    batch = make_batch([(64, 64)], [2])
    sum(compute_losses(model, batch).values()).backward()
    assert all(gradient.isfinite().all() for gradient in get_gradients(model).values())
    assert model(**model.data_preprocessor(batch), mode="tensor").boxes.shape == (2, 1, 85, 4)
    detections = model.eval().test_step(batch)[0].pred_instances
    assert len(detections) == min(85 * 3, model.test_cfg["max_per_img"])


def test_out_of_range_label_error_names_the_image_and_label():
    batch = make_batch()
    batch["data_samples"][1].gt_instances.labels[0] = 3
    with pytest.raises(ValueError, match=r"Image 1 has a target with label 3.* 3 classes"):
        compute_losses(build_tiny_model("detr_r50"), batch)


@pytest.mark.parametrize("name", ["detr_r50", "mask_dino_r50", "mask_dino_r50_panoptic"])
@torch.no_grad()
def test_each_detection_has_the_index_of_its_query(name):
    model = build_tiny_model(name).eval()
    model.test_cfg["things"] = [0, 2]
    batch = make_batch([(64, 96)], [0])
    detections = model.test_step(batch)[0].pred_instances
    boxes = model(**model.data_preprocessor(batch), mode="tensor").boxes[-1, 0, detections.queries]
    assert len(detections.queries.unique()) > 3
    expected = cxcywh_to_xyxy(boxes) * torch.tensor([96, 64] * 2)
    assert_close(detections.bboxes, expected, atol=1e-3, rtol=0)
