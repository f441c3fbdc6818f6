"""The parity checks pass for every family, and detect injected faults."""

import pytest
import torch

from detr_plugins.acceleration.attention_backends import list_attention_shapes
from detr_plugins.acceleration.execution_plan import Component, ExecutionPlan, make_training_plan
from detr_plugins.acceleration.self_check import parity_checks
from detr_plugins.acceleration.self_check.__main__ import run_checks
from detr_plugins.acceleration.self_check.check_runner import PASSED_LINE, Check, CheckTask
from detr_plugins.acceleration.self_check.comparison import MismatchError, make_comparable
from detr_plugins.acceleration.self_check.fallback import list_checks
from tools.toys import make_tiny_config

from ...support import fault_injection
from ...support.models import VARIANTS, build_model, build_tiny_model
from ...support.simulated_graphs import simulate_cuda_graphs
from ..plans import GRAPH_MODES

# Other variants have the same modules.
REDUNDANT_VARIANTS = (
    "deformable_detr_r50_refine",
    "deformable_detr_r50_single_scale",
    "dab_detr_r50",
)


def run_checks_in_process(checks, model):
    device = next(model.parameters()).device
    run_checks(CheckTask(checks, device, list_attention_shapes(model), model, uses_ddp=False))


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", GRAPH_MODES)
@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in REDUNDANT_VARIANTS])
def test_every_family_passes_with_dropout_in_bf16(name, device, without_tf32, capsys):
    model = build_model(make_tiny_config(name, dropout=0.1)).to(device)
    plan = make_training_plan(model, "bf16", step_count=1)
    assert plan.step_graphs
    run_checks_in_process(list_checks(plan), model)
    assert capsys.readouterr().out.count(PASSED_LINE) == 4 + (plan.attention_backend is not None)


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_partly_trained_model_passes(device, without_tf32, capsys):
    config = make_tiny_config("rf_detr_nano")
    config.model.train_cfg = {"freeze_backbone": True, "query_groups": 2}
    model = build_model(config).to(device)
    checks = list_checks(make_training_plan(model, "bf16", step_count=1))
    run_checks_in_process(checks, model)
    assert capsys.readouterr().out.count(PASSED_LINE) == len(checks)


@pytest.mark.parametrize(
    ("inject_fault", "name", "error"),
    [
        (fault_injection.shrink_bf16_backbone_gradient, "dfine_s", "the gradient of backbone"),
        (fault_injection.freeze_dropout_mask, "detr_r50", "does not draw independent masks"),
        (fault_injection.redraw_backward_dropout_mask, "detr_r50", "dropout's gradient is off"),
    ],
)
def test_faults_that_rounding_or_randomness_could_hide_are_detected(
    inject_fault, name, error, monkeypatch
):
    inject_fault(monkeypatch)
    model = build_model(make_tiny_config(name, dropout=0.1))
    plan = ExecutionPlan(torch.bfloat16, "cpu", tuned_step=True)
    with pytest.raises(MismatchError, match=error):
        run_checks_in_process([Check(Component.STEP, plan)], model)


@pytest.mark.parametrize(
    ("inject_fault", "error"),
    [
        (fault_injection.freeze_learning_rates, "the update is off"),
        (fault_injection.freeze_moving_average, "the moving average is off"),
    ],
)
def test_frozen_learning_rate_or_moving_average_is_detected(inject_fault, error, monkeypatch):
    simulate_cuda_graphs(monkeypatch)
    inject_fault(monkeypatch)
    model = build_tiny_model("detr_r50")
    with pytest.raises(MismatchError, match=error):
        parity_checks.check_step(model, make_training_plan(model))


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_fp16_overflow_lowers_the_loss_scale(device, monkeypatch):
    model = build_model(make_tiny_config("detr_r50")).to(device)
    make_comparable(model)
    plan = make_training_plan(model, "fp16", step_count=1)
    monkeypatch.setattr(parity_checks, "INITIAL_LOSS_SCALE", 2.0**17)  # Beyond fp16's range.
    parity_checks.check_step(model, plan)
    monkeypatch.setattr(parity_checks, "MIN_LOSS_SCALE", 2.0**17)
    with pytest.raises(MismatchError, match="nan"):
        parity_checks.check_step(model, plan)
