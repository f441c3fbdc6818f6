"""The console output of `detr-plugins train` during a run."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from rich.progress import BarColumn, Progress, TextColumn

from ..errors import format_count
from .timed_loop import format_epoch, get_completed_epochs, is_timed
from .validation_subset import can_choose_subset, describe_subset

_METRIC_LABELS = {
    "coco/bbox_mAP": "AP",
    "coco/bbox_mAP_50": "AP50",
    "coco/segm_mAP": "mask AP",
    "coco_panoptic/PQ": "PQ",
    "val_loss": "validation loss",
}
_KEYS_WITHOUT_NEAR_DUPLICATES = {
    "coco/bbox_mAP": "coco/bbox_mAP_without_near_duplicates",
    "coco/segm_mAP": "coco/segm_mAP_without_near_duplicates",
}
_NEAR_DUPLICATE_COUNT_KEY = "coco/near_duplicates"
MAX_VALIDATION_LINES = 25  # A run with more validations prints only some of them.
PRINT_INTERVAL_SECONDS = 30  # Between progress lines, if the console is not interactive.


def _format_without_near_duplicates(metrics: Mapping[str, float], key: str) -> str:
    """Return the text that follows the value of `key` if some images are near-duplicates."""
    if key not in _KEYS_WITHOUT_NEAR_DUPLICATES or _NEAR_DUPLICATE_COUNT_KEY not in metrics:
        return ""
    duplicates = format_count(metrics[_NEAR_DUPLICATE_COUNT_KEY], "near-duplicate")
    value = metrics.get(_KEYS_WITHOUT_NEAR_DUPLICATES[key])
    score = "undefined" if value is None else f"{value:.3f}"
    return f" ({score} without {duplicates} of training images)"


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Format the main metrics, or all of them if there is no main one."""
    main_labels = {key: label for key, label in _METRIC_LABELS.items() if key in metrics}
    labels = main_labels or {key: key for key in metrics}
    return ", ".join(
        f"{label} {metrics[key]:.3f}{_format_without_near_duplicates(metrics, key)}"
        for key, label in labels.items()
    )


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows a progress bar with the remaining time, and prints a line for each validation."""

    priority = "LOWEST"
    _last_print_time = math.inf

    def __init__(self) -> None:
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[details]}"),
        )
        self._bar = Progress(*columns)
        self._next_line_progress = 0.0  # In epochs, or as a fraction of a timed run.
        self._task = self._bar.add_task("Starting", details="")

    def before_train(self, runner: Runner) -> None:
        for adaptation in getattr(runner, "weight_adaptations", ()):
            print(f"Of the weights, {adaptation}.", flush=True)
        self._start_time = self._last_print_time = time.monotonic()
        self._first_step = runner.iter
        self._bar.start()

    def _print_progress(self, line: str, force: bool = False) -> None:
        """Print at intervals if the output is a file or a notebook, which cannot show the bar."""
        is_due = force or time.monotonic() - self._last_print_time >= PRINT_INTERVAL_SECONDS
        if is_due and not self._bar.console.is_interactive:
            self._last_print_time = time.monotonic()
            print(line, flush=True)

    def close(self) -> None:
        self._bar.stop()

    def after_train(self, runner: Runner) -> None:
        length = format_count(round(get_completed_epochs(runner), 2), "epoch")
        if is_timed(runner):
            length = f"{format_count(runner.iter, 'step')}, {length}"
            self._bar.update(self._task, completed=runner.train_loop.seconds)
        self._bar.update(self._task, description=length)
        self.close()

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        loop = runner.train_loop
        step = runner.iter + 1
        step_count = step - self._first_step
        if is_timed(runner):
            completed = loop.elapsed_seconds
            total = loop.seconds
            epoch = runner.epoch + (batch_idx + 1) / len(loop.dataloader)
            title = f"Step {step}, epoch {epoch:.2f}"
            timing = f"{format_duration(completed)} of {format_duration(total)}"
        else:
            completed = step
            total = max(runner.max_iters, step)
            title = f"Epoch {runner.epoch + 1} of {runner.max_epochs}"
            seconds_left = (time.monotonic() - self._start_time) / step_count * (total - step)
            timing = f"{format_duration(seconds_left)} left"
        loss = runner.message_hub.get_scalar("train/loss").mean(50)
        lr = next(iter(runner.optim_wrapper.get_lr().values()))[0]
        details = f"loss {loss:.2f}, lr {lr:.1e}, {timing}"
        self._bar.update(
            self._task, description=title, completed=completed, total=total, details=details
        )
        is_first_estimate = step_count == min(5, runner.max_iters - self._first_step)
        self._print_progress(f"{title}: {details}", force=is_first_estimate)

    def after_val_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        bound = "at most " if is_timed(runner) and can_choose_subset(runner) else ""
        self._print_progress(
            f"Validating: batch {batch_idx + 1} of {bound}{len(runner.val_dataloader)}"
        )

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if is_timed(runner):
            completed = runner.train_loop.progress
            total = 1
            title = f"Step {runner.iter}, epoch {format_epoch(get_completed_epochs(runner))}"
        else:
            completed = runner.epoch
            total = runner.max_epochs
            title = f"Epoch {runner.epoch}"
        if completed >= min(self._next_line_progress, total):
            self._next_line_progress = completed + total / MAX_VALIDATION_LINES
            self._print_metrics(runner, title, metrics or {})

    def before_initial_validation(self, runner: Runner) -> None:
        title = "Validating the initial weights"
        self._bar.update(self._task, description=title)
        self._print_progress(f"{title}.", force=True)

    def after_initial_validation(self, runner: Runner, metrics: dict) -> None:
        self._print_metrics(runner, "Initial weights", metrics)
        self._start_time = time.monotonic()  # The remaining time is extrapolated from it.

    def _print_metrics(self, runner: Runner, title: str, metrics: Mapping[str, float]) -> None:
        subset = describe_subset(runner)
        scores = format_metrics(metrics) + (f", on {subset}" if subset else "")
        print(f"{title}: {scores}", flush=True)
