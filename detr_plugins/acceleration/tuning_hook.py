"""Applies a run's execution plan."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner

from ..compat.allocators import keep_freed_host_memory
from ..compat.distributed import unwrap_model
from ..errors import InputError
from .attention_backends import use_attention_backend
from .execution_plan import (
    LONG_RUN_STEPS,
    ExecutionPlan,
    make_eager_plan,
    make_prediction_plan,
    make_training_plan,
)
from .fp32_casts import insert_fp32_casts
from .optimizer import GuardedOptimWrapper
from .prediction import PlainPrediction
from .self_check.fallback import select_verified_plan
from .step_state import DelegatesAveraging, MovingAverage
from .tuned_prediction import TunedPrediction
from .tuned_step import TunedStep

MAX_LOG_HISTORY = 10_000  # mmengine copies a value's whole history each time that it logs it.


def _sample_batch_shape(runner: Runner) -> tuple[int, int, int]:
    """Return the batch size, and the height and width of one augmented training image."""
    _, height, width = runner.train_dataloader.dataset[0]["inputs"].shape
    return runner.cfg.train_dataloader.batch_size, height, width


@HOOKS.register_module()
class TuningHook(Hook):
    """Plans the run from the config's `tuned` and `precision`, verifies the plan, and applies it.

    Args:
        compile: Compile the layers. By default, on a GPU, in runs of at least `compile_from` steps.
        grid: Varying image sizes are padded to multiples of this many pixels. The default on a GPU
            is 64 in runs of 5,000 steps or more, and otherwise 128.
        compile_from: The number of steps whose savings repay this model's compilation.
    """

    priority = "LOW"  # After EMAHook has swapped its weights in.

    def __init__(
        self,
        compile: bool | None = None,
        grid: int | None = None,
        compile_from: int = LONG_RUN_STEPS,
    ) -> None:
        self.compile = compile
        self.grid = grid
        self.compile_from = compile_from
        self._reset_state()

    def _reset_state(self) -> None:
        self.plan: ExecutionPlan | None = None
        self._step: TunedStep | None = None
        self._prediction: TunedPrediction | None = None
        self._exit_stack = ExitStack()

    def _verify_and_apply_plan(
        self, requested_plan: ExecutionPlan, runner: Runner
    ) -> ExecutionPlan:
        model = unwrap_model(runner.model)
        batch_shape = _sample_batch_shape(runner) if requested_plan.compiled else None
        self.plan = select_verified_plan(requested_plan, runner.model, batch_shape=batch_shape)
        self._exit_stack.enter_context(use_attention_backend(model, self.plan.attention_backend))
        if self.plan.dtype != torch.float32:
            insert_fp32_casts(model)
        if runner.cfg.get("tuned", True) and next(model.parameters()).device.type == "cpu":
            keep_freed_host_memory()
        return self.plan

    def _override_attribute(self, owner: object, name: str, replacement: object) -> None:
        self._exit_stack.enter_context(patch.object(owner, name, replacement))

    def _take_over_averaging(self, runner: Runner) -> MovingAverage | None:
        """Return the moving average that the tuned step can update instead of its `EMAHook`."""
        for hook in runner.hooks:
            starts_at_once = isinstance(hook, EMAHook) and not (hook.begin_iter or hook.begin_epoch)
            if starts_at_once and isinstance(hook.ema_model, DelegatesAveraging):
                self._override_attribute(hook.ema_model, "is_delegated", True)
                return hook.ema_model.moving_average
        return None

    def _make_requested_plan(self, runner: Runner) -> ExecutionPlan:
        model = unwrap_model(runner.model)
        wrapper = runner.optim_wrapper
        is_guarded = isinstance(wrapper, GuardedOptimWrapper)
        precision = runner.cfg.get("precision")
        if is_guarded and wrapper.dtype == torch.bfloat16 and precision in (None, "auto"):
            precision = "bf16"
        if runner.cfg.get("tuned", True):
            compiled = True if runner.cfg.get("compile") else self.compile  # mmengine's own option.
            if compiled is None and runner.max_iters < self.compile_from:
                compiled = False
            plan = make_training_plan(
                model, precision, runner.max_iters, is_guarded, compiled, self.grid
            )
        else:
            plan = make_eager_plan(model, precision)
        if plan.dtype != torch.float32 and not is_guarded:
            raise InputError(f"precision={precision} needs optim_wrapper.type=GuardedOptimWrapper.")
        return plan

    def before_train(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        wrapper = runner.optim_wrapper
        requested_plan = self._make_requested_plan(runner)
        plan = self._verify_and_apply_plan(requested_plan, runner)
        if isinstance(wrapper, GuardedOptimWrapper):
            wrapper.dtype = plan.dtype
        if requested_plan.tuned_step:
            # The self-check's result also holds for eager steps and validation losses.
            self._override_attribute(model.criterion.assigner, "backend", plan.assignment_backend)
        if plan.tuned_step:
            self._step = TunedStep(model, plan, wrapper, self._take_over_averaging(runner))
            self._override_attribute(runner.model, "train_step", self._step)
            runner.logger.info(f"Training with {plan}. Set tuned=False for the eager step.")
        else:
            reason = plan.untuned_reason
            runner.logger.info(f"Training with {plan}. The step is not tuned: {reason}.")

    def before_train_epoch(self, runner: Runner) -> None:
        if self._step is not None:
            self._step.reload_weights()  # A hook may have changed frozen weights.

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        if batch_idx % 1000 == 1:
            for history in runner.message_hub.log_scalars.values():
                history.max_length = MAX_LOG_HISTORY

    def before_val_epoch(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        plan = self.plan
        if plan is None:
            make_plan = make_prediction_plan if runner.cfg.get("tuned", True) else make_eager_plan
            requested_plan = make_plan(model, runner.cfg.get("precision"))
            plan = self._verify_and_apply_plan(requested_plan, runner)
            runner.logger.info(f"Predicting with {plan}.")
        if self._prediction is not None:
            self._prediction.compute_model.reload_weights()
        elif "val_step" not in vars(runner.model):
            self._prediction = TunedPrediction(model, plan) if plan.tuned_prediction else None
            for name in ("val_step", "test_step"):
                step = self._prediction or PlainPrediction(model, plan)
                self._override_attribute(runner.model, name, step)

    before_test_epoch = before_val_epoch

    def after_run(self, runner: Runner) -> None:
        self._exit_stack.close()
        self._reset_state()
