"""Time a training command from inside. It does not import detr_plugins, as peers use it."""

import json
import resource
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from .machine_lock import lock_machine

READINGS_PREFIX = "READINGS"


def parse_readings(output: str) -> dict[str, Any]:
    return json.loads(output.rpartition(READINGS_PREFIX)[2].splitlines()[0])


class Stopwatch:
    """Times `steps` steps after `warm_up`, with the machine to itself if `scratch` is given."""

    def __init__(self, warm_up: int, steps: int, scratch: str | None = None) -> None:
        self.warm_up = warm_up
        self.steps = steps
        self.scratch = scratch
        self.readings: dict[str, Any] = {"memory": []}
        self._step_count = 0
        self._lock = ExitStack()

    def _read_clocks(self) -> dict[str, float]:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        host_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        device_gib = torch.cuda.memory_reserved() / 2**30
        self.readings["memory"].append((self._step_count, host_gib, device_gib))
        return {
            "step_seconds": time.perf_counter(),
            "main_thread_seconds": time.thread_time(),
            "process_seconds": time.process_time(),
        }

    def count_step(self) -> bool:
        """Call this after each step. Return whether the measurement is complete."""
        self._step_count += 1
        if self._step_count == 1:
            self.readings["first_step_time"] = time.time()
        if self._step_count == self.warm_up:
            if self.scratch is not None:
                self._lock.enter_context(lock_machine(Path(self.scratch), exclusive=True))
            self._start_times = self._read_clocks()
        if self._step_count < self.warm_up + self.steps:
            return False
        for name, end_time in self._read_clocks().items():
            self.readings[name] = (end_time - self._start_times[name]) / self.steps
        self._lock.close()
        return True

    def report_and_exit(self) -> None:
        print(READINGS_PREFIX, json.dumps(self.readings), flush=True)
        sys.exit()


@HOOKS.register_module()
class StopwatchHook(Hook):
    """Runs a `Stopwatch` with these `settings`. `gibibytes` limits torch's GPU memory."""

    priority = "LOWEST"

    def __init__(self, gibibytes: float | None = None, **settings: Any) -> None:
        self.stopwatch = Stopwatch(**settings)
        if gibibytes and torch.cuda.is_available():
            fraction = gibibytes * 2**30 / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0))

    def before_run(self, runner: Runner) -> None:
        self.stopwatch.readings["built_time"] = time.time()

    def before_train(self, runner: Runner) -> None:
        self.stopwatch.readings["checked_time"] = time.time()

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        if self.stopwatch.count_step():
            data_times = runner.message_hub.get_scalar("train/data_time")
            self.stopwatch.readings["data_seconds"] = float(data_times.mean(self.stopwatch.steps))
            self.stopwatch.report_and_exit()
