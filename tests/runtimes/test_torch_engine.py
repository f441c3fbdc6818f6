"""What a call of `TorchEngine` does and leaves out, and its switch of plans after the self-check."""

import pickle
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from detr_plugins import Predictor
from detr_plugins.acceleration.execution_plan import Component
from detr_plugins.acceleration.rewrites.compute_model import ComputeModel
from detr_plugins.acceleration.self_check import check_runner, parity_checks
from detr_plugins.acceleration.self_check.comparison import MismatchError
from detr_plugins.ops import resize
from detr_plugins.runtimes import torch_engine

from ..support.models import perturb_weights
from ..support.runs import save_untrained_checkpoint
from ..support.simulated_graphs import simulate_cuda_graphs

IMAGES = np.random.default_rng(0).integers(256, size=(3, 70, 110, 3), dtype=np.uint8)
OPTIONS = {"threshold": 0, "precision": "fp32"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_untrained_checkpoint("deformable_detr_r50", tmp_path_factory.mktemp("weights"))


@pytest.fixture
def simulated_gpu(monkeypatch):
    simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(resize, "supports_device_resize", lambda device: True)


def test_weights_are_copied_once_after_a_change_and_else_never(weights, monkeypatch):
    first = Predictor(weights, **OPTIONS)
    predictors = [first, Predictor(first.detector, **OPTIONS)]
    old_scores = [predictor(IMAGES[0]).scores for predictor in predictors]
    reload_weights = Mock(wraps=ComputeModel.reload_weights)
    monkeypatch.setattr(ComputeModel, "reload_weights", lambda self: reload_weights(self))
    with monkeypatch.context() as patches:
        patches.setattr(nn.Module, "named_modules", None)  # No call walks over the modules.
        for predictor, scores in zip(predictors * 2, old_scores * 2, strict=True):
            np.testing.assert_array_equal(predictor(IMAGES[0]).scores, scores)
    assert reload_weights.call_count == 0
    perturb_weights(first.detector)
    new_scores = [predictor(IMAGES[0]).scores for predictor in predictors * 2]
    assert reload_weights.call_count == 2
    expected = Predictor(first.detector, **OPTIONS)(IMAGES[0]).scores
    assert abs(expected - old_scores[0]).max() > 1e-3
    np.testing.assert_allclose(new_scores, [expected] * 4, atol=1e-5)


@pytest.mark.slow
def test_safe_path_serves_until_the_self_check_has_passed(weights, simulated_gpu, monkeypatch):
    may_finish = threading.Event()
    components = []

    def pass_when_allowed(task):
        components.extend(check.component for check in task.checks)
        assert may_finish.wait(60)
        return check_runner.TaskResult(len(task.checks))

    monkeypatch.setattr(check_runner, "_run_in_subprocess", pass_when_allowed)
    predictor = Predictor(weights, **OPTIONS)
    engine = predictor.engine
    expected = [predictor(image) for image in IMAGES]
    assert engine.plan.attention_backend == "reference"
    assert not engine.plan.prediction_graphs
    assert not engine.plan.device_resize
    may_finish.set()
    engine._pending_check.wait()
    predictor(IMAGES[0])
    assert components == [Component.ATTENTION, Component.RESIZE, Component.PREDICTION]
    assert engine.plan.prediction_graphs

    monkeypatch.setattr(predictor.preprocess, "_resize_antialiased", None)
    monkeypatch.setattr("cv2.resize", None)
    for is_bgr in (False, True):
        results = predictor(list(IMAGES[..., ::-1] if is_bgr else IMAGES), bgr=is_bgr)
        for actual, reference, image in zip(results, expected, IMAGES, strict=True):
            np.testing.assert_allclose(actual.scores, reference.scores, atol=2e-3)
            np.testing.assert_allclose(
                np.sort(actual.boxes, 0), np.sort(reference.boxes, 0), atol=1
            )
            np.testing.assert_array_equal(actual.image, image)
    assert len(engine._step.runner) == 1


def test_results_hold_a_bounded_number_of_uploaded_images(weights, simulated_gpu, monkeypatch):
    monkeypatch.setattr("detr_plugins.acceleration.cuda_graphs.supports_graphs", lambda _: False)
    monkeypatch.setattr(torch_engine, "MAX_RETAINED_BYTES", 2 * torch_engine.MIN_CHARGED_BYTES)
    predictor = Predictor(weights, bgr=True, **OPTIONS)
    buffer = np.empty_like(IMAGES[0])
    for _ in range(2):  # The second round uses the memory that the first one's results freed.
        results = []
        for image in IMAGES:
            buffer[:] = image[..., ::-1]
            results.append(predictor(buffer))
        assert ["image" in vars(result) for result in results] == [False, False, True]
        assert b"torch" not in pickle.dumps(results)
        np.testing.assert_array_equal([result.image for result in results], IMAGES)


def test_failed_resize_check_disables_only_the_device_resize(weights, simulated_gpu, monkeypatch):
    def fail_resize(task):
        components = [check.component for check in task.checks]
        if Component.RESIZE in components:
            return check_runner.TaskResult(components.index(Component.RESIZE), "wrong pixels")
        return check_runner.TaskResult(len(components))

    monkeypatch.setattr(check_runner, "_run_in_subprocess", fail_resize)
    predictor = Predictor(weights, **OPTIONS)
    predictor.wait_for_self_check()
    assert predictor.engine.plan.prediction_graphs
    assert not predictor.engine.plan.device_resize


def test_error_in_the_self_check_keeps_the_safe_path(
    weights, simulated_gpu, monkeypatch, log_messages
):
    monkeypatch.setattr(check_runner, "_run_in_subprocess", Mock(side_effect=OSError("disk full")))
    predictor = Predictor(weights, **OPTIONS)
    predictor.wait_for_self_check()
    assert len(predictor(IMAGES[0]))
    assert not predictor.engine.plan.prediction_graphs
    assert "disk full" in log_messages[-1]


def test_resize_check_detects_missing_antialiasing(monkeypatch):
    parity_checks.check_resize(torch.device("cpu"))
    monkeypatch.setattr(
        parity_checks,
        "resize_on_device",
        lambda pixels, size, antialias: resize.resize_on_device(pixels, size, False),
    )
    with pytest.raises(MismatchError, match="a resize to 96×96"):
        parity_checks.check_resize(torch.device("cpu"))


def test_result_keeps_its_pixels_when_the_caller_reuses_a_buffer(weights, monkeypatch):
    predictor = Predictor(weights, **OPTIONS)
    monkeypatch.setattr("detr_plugins.inference.inputs.is_gpu_tensor", torch.is_tensor)
    array = IMAGES[0].copy()
    array_result = predictor(array)
    tensor_result = predictor(torch.from_numpy(array).permute(2, 0, 1))
    array[:] = 0
    assert "image" not in vars(tensor_result)
    np.testing.assert_array_equal(tensor_result.boxes, array_result.boxes)
    for result in (array_result, pickle.loads(pickle.dumps(tensor_result)), tensor_result):
        assert result.size == (70, 110)
        np.testing.assert_array_equal(result.image, IMAGES[0])
