"""A training loop with a time limit."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmdet.registry import LOOPS
from mmengine.dist import broadcast_object_list
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch import nn

from .validation_subset import (
    MIN_VALIDATION_IMAGES,
    can_choose_subset,
    choose_subset,
    count_validation_images,
    try_choosing_subset,
)

# Keys in the message hub, which checkpoints store
_PROGRESS = "timed_progress"
_TIME_LIMIT = "timed_seconds"
_VALIDATION_SECONDS = "timed_validation"
_INITIAL_VALIDATION_SECONDS = "timed_initial_validation"  # Without saving a checkpoint.
_EPOCH_FRACTION = "timed_epoch_fraction"

INFERENCE_COST = 0.35  # Relative to training on an image. It applies until the first validation.
SAVING_SECONDS = 4  # It also covers loading the model that is tested.
FIRST_VALIDATION_PROGRESS = 0.15  # The first validation is due at this fraction of the schedule.
MAX_VALIDATION_PROGRESS = 0.85  # After this fraction, only the final validation runs.
MAX_EVALUATION_FRACTION = 0.1  # Of the time limit, for one validation or for the test.
MIN_TRAINING_PER_VALIDATION = 3  # Training time on each side of a validation, relative to its own.
MIN_TRAINING_FRACTION = 0.25  # Of the time, for a resumed run whose validation is longer than that.


class SchedulerStepper:
    """Steps a run's parameter schedulers without `ParamSchedulerHook`."""

    def __init__(self, schedulers: Sequence[Any] | None, steps_per_epoch: int) -> None:
        self.schedulers = schedulers or ()
        self.steps_per_epoch = steps_per_epoch
        self.step = 0

    def advance_to_step(self, step: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They expect an optimizer step before their first.
            while self.step < step:
                self.step += 1
                for scheduler in sorted(self.schedulers, key=lambda scheduler: scheduler.by_epoch):
                    if not scheduler.by_epoch or self.step % self.steps_per_epoch == 0:
                        scheduler.step()


@LOOPS.register_module()
class TimedTrainLoop(EpochBasedTrainLoop):
    """Rescales the schedule of `max_epochs`, with its validations, to a time limit.

    The time counts from the job's start, and covers the last validation and a test. The first
    validation comes early, to measure their cost. If it exceeds its time, it selects a subset.

    An epoch is a pass over the data, so a validation or the end can fall inside one. The loop calls
    the hook method `after_train_segment` before each validation, after each epoch and at the end.
    `max_epochs` and `max_iters` are estimates, for the hooks that depend on the run's length.

    Args:
        runner: The runner, which passes itself.
        dataloader: The training loader or its config, which the runner passes.
        minutes: The time limit.
        **settings: The arguments of mmengine's `EpochBasedTrainLoop`, such as `max_epochs` and
            `val_interval`.
    """

    def __init__(self, runner: Any, dataloader: Any, minutes: float, **settings: Any) -> None:
        super().__init__(runner, dataloader, **settings)
        self.seconds = 60 * minutes
        self.planned_epochs = self.max_epochs
        self.progress = 0.0  # The fraction of the schedule that is done.
        self.steps_in_epoch = 0
        self.should_validate = False
        self.has_time_for_test = True
        self._forward_pass_count = 2 if runner.cfg.get("validation_loss") else 1  # In validation.
        self._deadline = 0.0
        self._max_evaluation_seconds = 0.0
        self._min_training_seconds = 0.0
        self._step_start = 0.0
        self._step_count = 0  # Since the start of this process, as are the training seconds.
        self._training_seconds = 0.0
        self._progress_at_validation = 0.0
        self._training_seconds_at_validation = 0.0

    @property
    def elapsed_seconds(self) -> float:
        """The part of `seconds` that is used, including that before a resume."""
        return self.seconds - (self._deadline - time.monotonic())

    def _estimate_image_seconds(self) -> float:
        """Return the time that a validation takes for each of its images."""
        runner = self.runner
        for key in (_VALIDATION_SECONDS, _INITIAL_VALIDATION_SECONDS):
            if (measured := runner.message_hub.get_info(key)) is not None:
                return measured / count_validation_images(runner)
        images_per_step = runner.cfg.train_dataloader.batch_size * runner.world_size
        step_seconds = self._training_seconds / self._step_count
        pass_count = self._forward_pass_count * getattr(runner.val_loop, "tiles_per_image", 1)
        return INFERENCE_COST * pass_count * step_seconds / images_per_step

    def _estimate_evaluation_seconds(self) -> tuple[float, float]:
        """Return the durations of a validation and of the test."""
        runner = self.runner
        if runner.val_loop is None:
            return 0.0, 0.0
        image_seconds = self._estimate_image_seconds()
        validation_seconds = image_seconds * count_validation_images(runner)
        if can_choose_subset(runner):
            subset_seconds = max(
                self._max_evaluation_seconds, MIN_VALIDATION_IMAGES * image_seconds
            )
            validation_seconds = min(validation_seconds, subset_seconds)
        test_seconds = (
            image_seconds / self._forward_pass_count * getattr(runner, "test_image_count", 0)
        )
        return validation_seconds, test_seconds

    def _is_validation_due(self, validation_seconds: float, seconds_left: float) -> bool:
        """Return whether to validate before the end, with `seconds_left` for training."""
        min_gap = MIN_TRAINING_PER_VALIDATION * validation_seconds
        if (
            self.runner.val_loop is None
            or self.progress >= MAX_VALIDATION_PROGRESS
            or seconds_left < min_gap
        ):
            return False
        is_first = self.runner.message_hub.get_info(_VALIDATION_SECONDS) is None
        if is_first and self.progress >= FIRST_VALIDATION_PROGRESS:
            return True
        if self._training_seconds - self._training_seconds_at_validation < min_gap:
            return False
        interval = self.val_interval / self.planned_epochs
        return self.progress - self._progress_at_validation >= interval

    def _record_step(self) -> None:
        """Advance the schedule by the step's fraction of the time that is left for training."""
        now = time.monotonic()
        step_seconds = max(now - self._step_start, 1e-6)
        self._step_start = now
        self._training_seconds += step_seconds
        self._step_count += 1
        self.steps_in_epoch += 1
        mean_step_seconds = self._training_seconds / self._step_count

        validation_seconds, test_seconds = self._estimate_evaluation_seconds()
        self.has_time_for_test = test_seconds <= self._max_evaluation_seconds
        reserved_test_seconds = test_seconds if self.has_time_for_test else 0
        reserved_seconds = validation_seconds + reserved_test_seconds + SAVING_SECONDS
        available = self._deadline - now - reserved_seconds - mean_step_seconds
        seconds_left = max(available, self._min_training_seconds - self._training_seconds, 0)
        self.progress = 1 - (1 - self.progress) * seconds_left / (seconds_left + step_seconds)
        decisions: list[Any] = [
            self.progress,
            self.progress == 1 or self._is_validation_due(validation_seconds, seconds_left),
            math.ceil(seconds_left / mean_step_seconds),
        ]
        broadcast_object_list(decisions)  # Ranks must validate and stop together.
        self.progress, self.should_validate, steps_left = decisions
        self._advance_schedulers()
        self._publish_state(steps_left)

    def _publish_state(self, steps_left: int) -> None:
        """Update the estimated length for hooks, and the message hub for checkpoints."""
        self._max_iters = self._iter + steps_left
        epochs_left = (self.steps_in_epoch + steps_left) / len(self.dataloader)
        self._max_epochs = self._epoch + math.ceil(epochs_left)
        self.runner.message_hub.update_info_dict(
            {
                _PROGRESS: self.progress,
                _TIME_LIMIT: self.seconds,
                _EPOCH_FRACTION: self.steps_in_epoch / len(self.dataloader) % 1,
                "max_iters": self._max_iters,
                "max_epochs": self._max_epochs,
            }
        )

    def _advance_schedulers(self) -> None:
        self._scheduler_stepper.advance_to_step(
            round(self.progress * self.planned_epochs * len(self.dataloader))
        )

    def run_epoch(self) -> None:
        runner = self.runner
        epoch_length = len(self.dataloader)
        runner.call_hook("before_train_epoch")
        runner.model.train()
        sampler: Any = getattr(self.dataloader.batch_sampler, "sampler", None)
        if self.steps_in_epoch and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self._iter)  # A resumed epoch must not repeat its first batches.
        for batch in self.dataloader:
            if self.steps_in_epoch == epoch_length:  # A resumed epoch needs only some batches.
                break
            self.run_iter(self.steps_in_epoch, batch)
            self._record_step()
            if self.progress == 1:
                break
            if self.should_validate and self.steps_in_epoch < epoch_length:
                self._end_segment()
                if self.stop_training:
                    runner.call_hook("after_train_epoch")
                    return
        runner.call_hook("after_train_epoch")
        if self.progress < 1 or self.steps_in_epoch == epoch_length:
            self._epoch += 1
            self.steps_in_epoch = 0
        self._end_segment()

    def _end_segment(self) -> None:
        start = time.monotonic()
        self.runner.call_hook("after_train_segment")
        if self.should_validate:
            self._validate(start)

    def _validate(self, start: float) -> None:
        """Validate, and record the time since `start`, which includes saving a checkpoint."""
        runner = self.runner
        if runner.val_loop is None:
            return
        if can_choose_subset(runner):
            checkpoint_seconds = time.monotonic() - start  # Two more follow a best score.
            deadline = self._deadline - SAVING_SECONDS - 2 * checkpoint_seconds
            choose_subset(runner, self._max_evaluation_seconds, deadline)
        runner.val_loop.run()
        runner.model.train()
        self._step_start = time.monotonic()
        self._progress_at_validation = self.progress
        self._training_seconds_at_validation = self._training_seconds
        runner.message_hub.update_info(_VALIDATION_SECONDS, self._step_start - start)

    @contextmanager
    def limit_initial_validation(self) -> Iterator[None]:
        """Give a validation before training the time of any other, and record its duration.

        It chooses the subset for the later ones, or raises `ValidationTimeoutError`.
        """
        start = time.monotonic()
        with try_choosing_subset(self.runner, MAX_EVALUATION_FRACTION * (self._deadline - start)):
            yield
        self.runner.message_hub.update_info(_INITIAL_VALIDATION_SECONDS, time.monotonic() - start)

    def _decide_on_test(self) -> None:
        """Allow a test that had no time reserved if the run has ended early enough for it."""
        _, test_seconds = self._estimate_evaluation_seconds()
        if not self._step_count:  # Nothing was reserved.
            self.has_time_for_test = test_seconds <= self._max_evaluation_seconds
        is_within_limit = time.monotonic() + test_seconds + SAVING_SECONDS <= self._deadline
        decision = [self.has_time_for_test or is_within_limit]
        broadcast_object_list(decision)
        self.has_time_for_test = decision[0]

    def run(self) -> nn.Module:
        runner = self.runner
        hub = runner.message_hub
        limit_ratio = self.seconds / hub.get_info(_TIME_LIMIT, self.seconds)
        self.progress = min(hub.get_info(_PROGRESS, 0.0) / limit_ratio, 1)
        self._progress_at_validation = self.progress
        self.steps_in_epoch = int(hub.get_info(_EPOCH_FRACTION, 0) * len(self.dataloader) + 1e-6)
        start_time = getattr(runner, "start_time", time.monotonic())
        self._deadline = start_time + self.seconds * (1 - self.progress)
        self._scheduler_stepper = SchedulerStepper(runner.param_schedulers, len(self.dataloader))
        runner.param_schedulers = []  # Their hook must not step them as well.
        self._advance_schedulers()
        # Gradient accumulation would fail after the planned number of steps; -1 means no limit.
        runner.optim_wrapper._max_counts = -1
        runner.call_hook("before_train")

        self._step_start = now = time.monotonic()
        self._max_evaluation_seconds = MAX_EVALUATION_FRACTION * (self.seconds - (now - start_time))
        self._min_training_seconds = MIN_TRAINING_FRACTION * (self._deadline - now)
        if self.progress == 1:  # It was stopped in its last validation.
            self._validate(now)
        while self.progress < 1 and not self.stop_training:
            self.run_epoch()
        self._decide_on_test()
        runner.call_hook("after_train")
        return runner.model


def is_timed(runner: Runner) -> bool:
    return isinstance(runner.train_loop, TimedTrainLoop)


def get_completed_epochs(runner: Runner) -> float:
    """Return the number of passes over the data so far, which is fractional in a timed run."""
    loop = runner.train_loop
    if is_timed(runner) and loop.steps_in_epoch:
        return runner.epoch + loop.steps_in_epoch / len(loop.dataloader)
    return runner.epoch


def format_epoch(epoch: float) -> str:
    return f"{round(epoch, 2):g}"
