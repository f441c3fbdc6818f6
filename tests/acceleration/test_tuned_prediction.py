import pytest
import torch
from torch.testing import assert_close

from detr_plugins.acceleration import tuned_prediction
from detr_plugins.acceleration.tuned_prediction import TunedPrediction

from ..support.models import build_tiny_model, make_batch, perturb_weights
from .plans import DEVICE_MODES, GRAPH_MODES, make_plan

pytestmark = pytest.mark.usefixtures("without_tf32")


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", DEVICE_MODES)
@pytest.mark.parametrize("name", ["detr_r50", "dino_r50", "deformable_detr_dpt_tiny", "dfine_s"])
@torch.no_grad()
def test_tuned_prediction_equals_eager_before_and_after_a_weight_update(name, device, monkeypatch):
    monkeypatch.setattr(tuned_prediction, "MAX_COUNTED_SHAPES", 2)
    model = build_tiny_model(name).to(device).eval()
    predict = TunedPrediction(model, make_plan(model))
    for seed in range(6):  # Enough calls for a capture.
        if seed == 4:
            perturb_weights(model)
            predict.compute_model.reload_weights()
        batch = make_batch([(96, 128), (80, 101), (96, 128)], (0, 0, 0), seed)
        for sample, eager_sample in zip(predict(batch), model.test_step(batch), strict=True):
            actual = sample.pred_instances
            expected = eager_sample.pred_instances.cpu()
            assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
            assert torch.cdist(actual.bboxes, expected.bboxes, p=1).amin(1).max() < 0.05
    for height in range(64, 70):
        predict(make_batch([(height, 64)], [0]))
    assert 0 < len(predict._call_counts) <= 2


@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_full_graph_cache_stops_capturing_and_evicts_nothing(device, monkeypatch):
    monkeypatch.setattr(tuned_prediction, "MAX_CAPTURED_SHAPES", 2)
    model = build_tiny_model("detr_r50").to(device)
    predict = TunedPrediction(model, make_plan(model))
    for height in (64, 65, 66, 67):
        for _ in range(4):
            predict(make_batch([(height, 64)], [0]))
    assert [shape[2] for shape, *_ in predict.runner._captures] == [64, 65]
