"""A run's history of losses and metrics, and the hooks that depend on it."""

import math
from collections.abc import Mapping
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..errors import format_count
from ..evaluation.error_analysis import ErrorAnalysis
from .timed_loop import get_completed_epochs, is_timed

_HISTORY_KEY = "report_history"  # In the message hub, which checkpoints store.
_INITIAL_METRICS_KEY = "initial_metrics"  # Likewise.
CLASS_AP_PREFIX = "AP of "  # A class name follows it.
History = dict[str, list[tuple[float, float]]]  # (epoch, value) pairs, by metric name.


def get_history(runner: Runner) -> History:
    return runner.message_hub.get_info(_HISTORY_KEY, {})


def get_main_metric_history(runner: Runner) -> list[tuple[float, float]]:
    """Return the (epoch, value) pairs of the evaluator's first metric."""
    return next((points for name, points in get_history(runner).items() if name != "loss"), [])


def get_error_analysis(runner: Runner) -> ErrorAnalysis | None:
    """Return the last validation's error analysis. Only a `DetectionMetric` on rank 0 has one."""
    analyses = [getattr(metric, "error_analysis", None) for metric in runner.val_evaluator.metrics]
    return next(filter(None, analyses), None)


def collect_validation_scores(runner: Runner, metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers among the last validation's `metrics`, and then its AP by class."""
    analysis = get_error_analysis(runner)
    ap_by_class = analysis.metrics["AP_by_class"] if analysis else {}
    values = {**metrics, **{CLASS_AP_PREFIX + name: ap for name, ap in ap_by_class.items()}}
    return {name: float(value) for name, value in values.items() if isinstance(value, (int, float))}


def record_initial_metrics(runner: Runner, metrics: Mapping[str, Any]) -> None:
    numbers = {
        name: float(value) for name, value in metrics.items() if isinstance(value, (int, float))
    }
    runner.message_hub.update_info(_INITIAL_METRICS_KEY, numbers)


def get_initial_metrics(runner: Runner) -> dict[str, float]:
    """Return the validation metrics of the initial weights, which are empty if they had none."""
    return runner.message_hub.get_info(_INITIAL_METRICS_KEY, {})


@HOOKS.register_module()
class HistoryHook(Hook):
    """Records the mean training loss and the validation metrics by epoch, in the message hub."""

    _first_step = 0  # The first step that the next recorded loss averages.

    def _record_value(self, runner: Runner, name: str, epoch: float, value: float) -> None:
        history = get_history(runner)
        history.setdefault(name, []).append((epoch, float(value)))
        runner.message_hub.update_info(_HISTORY_KEY, history)

    def _record_loss(self, runner: Runner, epoch: float) -> None:
        loss = runner.message_hub.get_scalar("train/loss").mean(runner.iter - self._first_step)
        self._record_value(runner, "loss", epoch, loss)
        self._first_step = runner.iter

    def before_train_epoch(self, runner: Runner) -> None:
        self._first_step = runner.iter

    def after_train_epoch(self, runner: Runner) -> None:
        if not is_timed(runner):
            self._record_loss(runner, runner.epoch + 1)

    def after_train_segment(self, runner: Runner) -> None:
        self._record_loss(runner, get_completed_epochs(runner))

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        for name, value in collect_validation_scores(runner, metrics or {}).items():
            self._record_value(runner, name, get_completed_epochs(runner), value)


@HOOKS.register_module()
class PatienceHook(Hook):
    """Early stopping on the evaluator's first metric.

    Args:
        patience: Stop after this many consecutive validations without an improvement.
        gain: The minimum increase over the best value that counts as an improvement.
    """

    priority = "LOWEST"

    def __init__(self, patience: int, gain: float = 0.001) -> None:
        self.patience = patience
        self.gain = gain

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        best_score = -math.inf
        wait_count = 0
        for _, score in get_main_metric_history(runner):
            if score >= best_score + self.gain:
                best_score = score
                wait_count = 0
            else:
                wait_count += 1
        if wait_count >= self.patience:
            runner.train_loop.stop_training = True
            validations = format_count(wait_count, "validation")
            runner.logger.warning(f"Stopping after {validations} without an improvement.")


@HOOKS.register_module()
class CatchUpHook(Hook):
    """On resuming, runs the checkpoint's validation if it is missing, because saving precedes it."""

    priority = "LOWEST"

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        epoch = runner.epoch
        if not epoch or runner.val_loop is None or type(loop) is not EpochBasedTrainLoop:
            return
        is_due = epoch % loop.val_interval == 0 or epoch >= loop.max_epochs
        is_missing = epoch not in dict(get_main_metric_history(runner))
        if is_due and is_missing and epoch >= loop.val_begin:
            runner.val_loop.run()
