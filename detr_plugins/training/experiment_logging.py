"""Sending a run's settings, curves and example detections to its experiment loggers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..evaluation.comparison import draw_examples
from ..visualization.loggers import ExperimentLogger, RunStatus
from .history import CLASS_AP_PREFIX, collect_validation_scores, get_error_analysis
from .run_details import collect_hyperparameters
from .timed_loop import get_completed_epochs

_STATE_KEY = "experiment_loggers"  # In the message hub, which checkpoints store.
_EXAMPLE_IMAGE_COUNT = 4
_UNDEFINED_AP = -1  # COCO's value for an object size that the data lacks.


def _name_scores(scores: Mapping[str, float], split: str) -> dict[str, float]:
    """Prefix the defined `scores` with their chart group, such as 'val/' or 'val_class_AP/'."""
    named_scores = {}
    for name, value in scores.items():
        if name.startswith(CLASS_AP_PREFIX):
            named_scores[f"{split}_class_AP/{name.removeprefix(CLASS_AP_PREFIX)}"] = value
        elif value != _UNDEFINED_AP:
            named_scores[f"{split}/{name}"] = value
    return named_scores


class ExperimentLoggingHook(Hook):
    """Logs on rank 0. Every value's step is the number of training steps before it.

    Args:
        logger_types: The loggers. They are opened before training, and `close_on_exit` closes them.
        interval: The number of steps between training values. Each is the mean since the last.
    """

    priority = "BELOW_NORMAL"  # Its `before_train` precedes the hooks that validate in theirs.

    def __init__(self, logger_types: Sequence[type[ExperimentLogger]], interval: int) -> None:
        self.logger_types = logger_types
        self.interval = interval
        self._loggers: list[ExperimentLogger] = []
        self._logged_step = 0

    def _open_loggers(self, runner: Runner) -> None:
        state = runner.message_hub.get_info(_STATE_KEY, {})
        runner.message_hub.update_info(_STATE_KEY, state)
        first_step = runner.iter + 1 if runner.iter else 0  # Step 0 has the initial validation.
        work_dir = Path(runner.work_dir).absolute()
        self._loggers = [create(work_dir, first_step, state) for create in self.logger_types]

    @contextmanager
    def close_on_exit(self) -> Iterator[None]:
        """On exit, close the open loggers with a status that says how the block ended."""
        status: RunStatus = "KILLED"
        try:
            yield
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            while self._loggers:
                self._loggers.pop().finish_run(status)

    def _log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for logger in self._loggers:
            logger.add_scalars(dict(scalars), step)

    def _log_training_values(self, runner: Runner, step: int) -> None:
        step_count = step - self._logged_step
        if not step_count:
            return
        scalars = {
            name: float(history.current() if name.endswith("lr") else history.mean(step_count))
            for name, history in runner.message_hub.log_scalars.items()
            if name.startswith("train/")
        }
        self._log_scalars(scalars, step)
        self._logged_step = step

    def before_train(self, runner: Runner) -> None:
        self._open_loggers(runner)
        self._logged_step = runner.iter
        hyperparameters = collect_hyperparameters(runner)
        for logger in self._loggers:
            logger.add_hyperparameters(hyperparameters)
            logger.add_config(runner.job.config)

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if self.every_n_train_iters(runner, self.interval):
            self._log_training_values(runner, runner.iter + 1)

    def after_train(self, runner: Runner) -> None:
        self._log_training_values(runner, runner.iter)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._log_training_values(runner, runner.iter)
        scalars = _name_scores(collect_validation_scores(runner, metrics or {}), "val")
        self._log_scalars({**scalars, "epoch": get_completed_epochs(runner)}, runner.iter)
        if analysis := get_error_analysis(runner):
            examples = draw_examples(analysis, _EXAMPLE_IMAGE_COUNT, analysis.threshold)
            for logger in self._loggers:
                logger.add_image("detections", np.asarray(examples), runner.iter)

    after_initial_validation = after_val_epoch

    def after_test_split(self, runner: Runner, metrics: Mapping[str, float]) -> None:
        with self.close_on_exit():
            self._open_loggers(runner)
            self._log_scalars(_name_scores(metrics, "test"), runner.iter)
