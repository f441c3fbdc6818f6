"""Validating the initial weights, as the baseline for a run's scores."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from ..acceleration.tuning_hook import TuningHook
from ..checkpoints.loading import LoadReport
from ..checkpoints.reading import Checkpoint
from ..detectors.detector import SetPredictionDetector
from ..evaluation.metrics import NMS_KEY, THRESHOLD_KEY
from ..structures.class_names import find_unmatched_class_names
from .history import get_initial_metrics, record_initial_metrics
from .hooks import ValidationLossHook
from .progress import format_metrics
from .timed_loop import is_timed
from .validation_subset import ValidationTimeoutError

# The hooks that compute a validation's metrics. The others act on them, and must not run.
_SCORING_HOOKS = (TuningHook, ValidationLossHook)


def has_weights_for_classes(
    detector: nn.Module, checkpoint: Checkpoint, report: LoadReport, classes: Sequence[str]
) -> bool:
    """Return whether `checkpoint` gave `detector` all that it needs to predict each of `classes`."""
    if not classes or any(not key.startswith("denoising.") for key in report.new):
        return False
    if not isinstance(detector, SetPredictionDetector):  # Other heads are not remapped by name.
        return checkpoint.class_names == list(classes)
    known_classes = checkpoint.get_head_spec(detector.bbox_head.scoring).class_names or ()
    return not find_unmatched_class_names(list(classes), known_classes)


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _validate_in_isolation(runner: Runner) -> dict:
    """Return the metrics of a validation that has no effect on training or on its checkpoints."""
    scoring_hooks = [hook for hook in runner.hooks if isinstance(hook, _SCORING_HOOKS)]
    try:
        with _preserve_random_state(), patch.object(runner, "_hooks", scoring_hooks):
            return runner.val_loop.run()
    finally:
        runner.model.train()
        # Starting workers draws a seed, so the next validation must start its own.
        runner.val_dataloader._iterator = None
        for key in (THRESHOLD_KEY, NMS_KEY):
            runner.message_hub.pop_info(key)
        for metric in runner.val_evaluator.metrics:  # After a timeout, they have partial results.
            metric.results.clear()


class InitialValidationHook(Hook):
    """Validates before the first step, if the runner's `knows_classes` is set.

    The scores stay out of the history, so they affect neither the best checkpoint nor early stopping.
    It calls the hook methods `before_initial_validation` and `after_initial_validation`.
    """

    priority = "LOWEST"

    def before_train(self, runner: Runner) -> None:
        if not runner.knows_classes or runner.val_loop is None:
            return
        runner.call_hook("before_initial_validation")
        try:
            if is_timed(runner):
                with runner.train_loop.limit_initial_validation():
                    metrics = _validate_in_isolation(runner)
            else:
                metrics = _validate_in_isolation(runner)
        except ValidationTimeoutError:
            runner.logger.info("There was no time to validate the initial weights.")
            return
        record_initial_metrics(runner, metrics)
        runner.logger.info(f"Initial weights: {format_metrics(get_initial_metrics(runner))}")
        runner.call_hook("after_initial_validation", metrics=metrics)
