"""Runs and predictors fall back from the components that fail the self-check, and keep the rest."""

from dataclasses import replace

import pytest

from detr_plugins.acceleration.execution_plan import ExecutionPlan, make_training_plan
from detr_plugins.acceleration.self_check import fallback
from detr_plugins.acceleration.self_check.fallback import select_verified_plan

from ...support.models import build_tiny_model
from ...support.runs import build_job, make_run_config, read_logged_values
from ...support.simulated_graphs import simulate_cuda_graphs

MODEL_NAME = "deformable_detr_r50"
NO_GRAPHS = {"step_graphs": False, "compiled": False}


@pytest.mark.slow
def test_run_finishes_without_the_component_that_failed(
    shapes, tmp_path, monkeypatch, log_messages
):
    simulate_cuda_graphs(monkeypatch, "freeze_pixels")
    build_job(make_run_config(MODEL_NAME, shapes, tmp_path)).train()
    (warning,) = [line for line in log_messages if "self-check failed" in line]
    (plan_message,) = [line for line in log_messages if line.startswith("Training with")]
    assert "is off by" in warning
    assert "the tuned step, matching on the GPU, the cpu attention" in plan_message
    assert len(read_logged_values(tmp_path)) == 4
    assert (tmp_path / "best.pth").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "plan_changes"),
    [
        (
            "corrupt_attention_gradient",
            "the values' gradient is off by 30",
            {"attention_backend": "reference"},
        ),
        ("use_greedy_assignment", "are not optimal", {"assignment_backend": "scipy"}),
        ("corrupt_compiler", "the compiled layers", {"compiled": False}),
        ("freeze_pixels", "the training step", NO_GRAPHS),
        ("corrupt_step", "the training step", {**NO_GRAPHS, "tuned_step": False}),
        ("skip_prediction_replays", "prediction (a replay is off", {"prediction_graphs": False}),
        (
            "crash_on_replay",
            "exited with status -9",
            {**NO_GRAPHS, "prediction_graphs": False, "assignment_backend": "scipy"},
        ),
    ],
)
def test_injected_fault_disables_only_its_component(
    fault, error, plan_changes, monkeypatch, log_messages
):
    simulate_cuda_graphs(monkeypatch, fault)
    model = build_tiny_model(MODEL_NAME)
    requested_plan = make_training_plan(model, compiled=fault == "corrupt_compiler", grid=1)
    assert select_verified_plan(requested_plan, model) == replace(requested_plan, **plan_changes)
    (warning,) = [line for line in log_messages if "self-check failed" in line]
    assert error in warning


@pytest.mark.slow
def test_unpicklable_model_keeps_the_attention_kernels(monkeypatch, log_messages):
    monkeypatch.setattr(fallback, "needs_self_check", lambda plan, device: True)
    model = build_tiny_model(MODEL_NAME)
    model.neck.register_forward_hook(lambda *_: None)
    plan = select_verified_plan(make_training_plan(model), model)  # In a real subprocess.
    assert plan == ExecutionPlan(attention_backend="cpu")
    assert "cannot be sent" in log_messages[-1]
