"""Trains one run, in the process or the Slurm job that was started for it."""

import json
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from .. import __version__
from ..acceleration.mmdet_attention import AccelerateHook
from ..compat.safe_globals import load_weights_only
from ..errors import InputError
from ..jobs.arguments import TrainingArguments
from ..jobs.work_dir import BEST_CHECKPOINT_NAME, find_latest_checkpoint
from ..ops.devices import describe_hardware
from ..outputs import OutputType, open_log, write_text
from ..training.detection_job import build_training_runner
from ..training.history import get_error_analysis
from ..training.runner import SafeRunner
from ..training.validation_subset import describe_subset
from .runs import Run

_TIMING_KEY = "leaderboard_timing"  # In the message hub, which checkpoints store.


class TimingHook(Hook):
    """Records the elapsed time, the throughput and the validation AP over time, across resumes.

    Args:
        start_time: The start of this process's part of the run, as a value of `time.monotonic`.
    """

    def __init__(self, start_time: float) -> None:
        self.timing: dict[str, Any] = {
            "seconds": 0.0,
            "step_seconds": 0.0,
            "images": 0,
            "curve": [],
        }
        self._start_time = start_time
        self._step_start: float | None = None  # The previous step's end, so data loading counts.

    def before_train(self, runner: Runner) -> None:
        self.timing = runner.message_hub.get_info(_TIMING_KEY, self.timing)
        runner.message_hub.update_info(_TIMING_KEY, self.timing)
        self._start_time -= self.timing["seconds"]

    def _update_seconds(self) -> None:
        self.timing["seconds"] = time.monotonic() - self._start_time

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        if self._step_start is None:
            self._step_start = time.monotonic()

    def after_train_iter(self, runner: Runner, data_batch: Any = None, **_: Any) -> None:
        assert self._step_start is not None
        now = time.monotonic()
        self.timing["step_seconds"] += now - self._step_start
        self.timing["images"] += len(data_batch["data_samples"])
        self._step_start = now
        self._update_seconds()

    def after_train_epoch(self, runner: Runner) -> None:
        self._step_start = None

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._step_start = None
        self._update_seconds()
        if analysis := get_error_analysis(runner):
            self.timing["curve"].append([self.timing["seconds"], analysis.metrics["AP"]])

    def after_train(self, runner: Runner) -> None:
        self._update_seconds()


def _select_checkpoint(work_dir: Path, curve: list) -> tuple[Path, float | None]:
    """Return the best checkpoint, or else the latest, and its validation AP."""
    path: Path | None = work_dir / BEST_CHECKPOINT_NAME
    if path and path.is_file():  # Its copy of the curve ends with its own validation.
        curve = load_weights_only(path)["message_hub"]["runtime_info"][_TIMING_KEY]["curve"]
    else:
        path = find_latest_checkpoint(work_dir)
    if path is None:
        raise InputError(f"The run saved no checkpoint in {work_dir}.")
    return path, curve[-1][1] if curve else None


def _collect_result(runner: SafeRunner, timing: dict[str, Any]) -> dict[str, Any]:
    """Return the content of run.json. Its file names are relative to the run's directory."""
    weights, validation_ap = _select_checkpoint(Path(runner.work_dir), timing["curve"])
    assert runner.config_path is not None
    return {
        "weights": weights.name,
        "config": runner.config_path.name,
        "validation_AP": validation_ap,
        "validation_subset": describe_subset(runner),
        "validation_curve": timing["curve"],
        "training_seconds": timing["seconds"],
        "training_images_per_second": timing["images"] / timing["step_seconds"],
        "hardware": describe_hardware(next(runner.model.parameters()).device),
        "version": __version__,
    }


def _train(run: Run) -> dict[str, Any]:
    """Train as `detr_plugins.train` does, but without reading the test split."""
    start_time = time.monotonic()
    arguments = TrainingArguments(
        **run.arguments, seed=run.seed, work_dir=run.directory, resume=True
    )
    runner = build_training_runner(arguments.to_request(), start_time)
    timing_hook = TimingHook(start_time)
    runner.register_hook(timing_hook)
    if run.accelerate:
        runner.register_hook(AccelerateHook())
    runner.train()
    return _collect_result(runner, timing_hook.timing)


def train_run(run: Run) -> None:
    """Start or resume `run`, with its output in its log, and write its result."""
    if run.is_finished:  # A Slurm job of an earlier command may have finished it meanwhile.
        return
    with open_log(run.log_path) as log, redirect_stdout(log), redirect_stderr(log):
        try:
            result = _train(run)
        except Exception:
            traceback.print_exc()
            raise
    write_text(run.result_path, json.dumps(result, indent=1), OutputType.NEW_FILE)
