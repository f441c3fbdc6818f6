"""Falling back from the requested execution plan to one that passes the self-check."""

from dataclasses import replace

import torch
from mmengine.dist import all_gather_object
from mmengine.model import is_model_wrapper
from torch import nn

from ...compat.distributed import unwrap_model
from ...compat.logs import log_warning
from ..attention_backends import AttentionShape, list_attention_shapes
from ..execution_plan import Component, ExecutionPlan
from .check_runner import Check, CheckRunner, CheckTask
from .process import stop_idle_process


def needs_self_check(plan: ExecutionPlan, device: torch.device) -> bool:
    """Return False for a CPU's default code paths, which the test suite covers."""
    return device.type == "cuda" or plan.step_graphs or plan.prediction_graphs or plan.compiled


def _list_training_checks(plan: ExecutionPlan) -> list[Check]:
    checks = []
    if plan.fused_norms:
        checks.append(Check(Component.NORMS, ExecutionPlan(plan.dtype)))
    if plan.assignment_backend != "scipy":
        assignment_plan = ExecutionPlan(
            step_graphs=plan.step_graphs, assignment_backend=plan.assignment_backend
        )
        checks.append(Check(Component.ASSIGNMENT, assignment_plan))
    step_plan = replace(
        plan,
        compiled=False,
        grid=1,
        tuned_prediction=False,
        prediction_graphs=False,
        device_resize=False,
    )
    # In 16 bits, rounding alone changes some gradients by a tenth, and could hide a fault.
    checks.append(Check(Component.STEP, replace(step_plan, dtype=torch.float32)))
    if plan.compiled:
        checks.append(Check(Component.COMPILATION, replace(step_plan, compiled=True)))
    elif plan.dtype != torch.float32:
        checks.append(Check(Component.STEP, step_plan))
    return checks


def list_checks(plan: ExecutionPlan) -> list[Check]:
    """Return checks that rely only on earlier ones, so that the first failure locates the fault."""
    eager_plan = ExecutionPlan(plan.dtype, plan.attention_backend)
    checks = []
    if plan.attention_backend not in (None, "reference"):
        checks.append(Check(Component.ATTENTION, eager_plan))
    if plan.device_resize:
        checks.append(Check(Component.RESIZE, ExecutionPlan(device_resize=True)))
    if plan.tuned_step:
        checks += _list_training_checks(plan)
    if plan.tuned_prediction:
        prediction_plan = replace(
            eager_plan, tuned_prediction=True, prediction_graphs=plan.prediction_graphs
        )
        checks.append(Check(Component.PREDICTION, prediction_plan))
    return checks


def select_verified_plan(
    plan: ExecutionPlan,
    model: nn.Module,
    sync_ranks: bool = True,
    batch_shape: tuple[int, int, int] | None = None,
    attention_shapes: list[AttentionShape] | None = None,
) -> ExecutionPlan:
    """Return `plan` without the components that fail on the model's device.

    With `sync_ranks`, all ranks must call this, and all get the same plan. Layers are compiled for
    the batch size, height and width in `batch_shape`. `attention_shapes` default to the model's.
    """
    gather = all_gather_object if sync_ranks else lambda value: [value]
    uses_ddp = is_model_wrapper(model)
    model = unwrap_model(model)
    device = next(model.parameters()).device
    plan = gather(plan)[0]
    if not needs_self_check(plan, device):
        return plan
    check_runner = CheckRunner()
    attention_shapes = attention_shapes or list_attention_shapes(model)
    failure_messages = []
    while True:
        task = CheckTask(list_checks(plan), device, attention_shapes, model, uses_ddp, batch_shape)
        failures = gather(check_runner.find_first_failure(task))
        failure = next(filter(None, failures), None)
        if failure is None:
            break
        failure_messages.append(f"{failure.component} ({failure.error})")
        plan = gather(plan.disable_component(failure.component, device))[0]
    stop_idle_process()
    if failure_messages:
        summary = "; then in ".join(dict.fromkeys(failure_messages))
        log_warning(
            f"The self-check failed in {summary}. Running instead with {plan}. "
            "`detr-plugins doctor --gpu` repeats the check, and prints a report."
        )
    return plan
