"""Which results of the self-check are cached, and under what key."""

import sys

import pytest

from detr_plugins.acceleration.execution_plan import Component, ExecutionPlan, make_training_plan
from detr_plugins.acceleration.self_check import check_runner, process
from detr_plugins.acceleration.self_check.check_runner import (
    ERROR_PREFIX,
    MISMATCH_PREFIX,
    PASSED_LINE,
)
from detr_plugins.acceleration.self_check.fallback import select_verified_plan

from ...support.models import build_tiny_model


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("import time; time.sleep(60)", "it timed out after 0.5 s"),
        ("import os; os.kill(os.getpid(), 9)", "its process exited with status -9"),
        (f"print('{ERROR_PREFIX}all CUDA-capable devices are busy')", "devices are busy"),
        (f"print('{MISMATCH_PREFIX}the boxes are off')", "the boxes are off"),
    ],
)
def test_mismatch_is_the_only_failure_that_is_cached(script, error, monkeypatch, log_messages):
    def select_plan(script, timeout_seconds):
        monkeypatch.setattr(process, "COMMAND", [sys.executable, "-S", "-c", script])
        monkeypatch.setattr(check_runner, "CHECK_TIMEOUT_SECONDS", timeout_seconds)
        return select_verified_plan(requested_plan, model)

    model = build_tiny_model("detr_r50")
    requested_plan = ExecutionPlan(tuned_prediction=True, prediction_graphs=True)
    assert select_plan(script, 0.5 if "timed out" in error else 60) == ExecutionPlan()
    assert error in log_messages[-1]
    expected = ExecutionPlan() if MISMATCH_PREFIX in script else requested_plan
    assert select_plan(f"print('{PASSED_LINE}')", 60) == expected


def test_results_are_cached_for_each_model_and_device(checked_components, monkeypatch):
    for name in ("deformable_detr_r50", "deformable_detr_r50", "dino_r50"):
        model = build_tiny_model(name)
        assert select_verified_plan(make_training_plan(model), model).step_graphs
    model_components = [Component.STEP, Component.PREDICTION]
    all_components = [Component.ATTENTION, Component.ASSIGNMENT, *model_components]
    assert checked_components == [all_components, model_components]
    monkeypatch.setattr(check_runner, "describe_device", lambda device: {"driver": "newer"})
    select_verified_plan(make_training_plan(model), model)
    assert checked_components[2:] == [all_components]
