"""Building a runner for a request, also in MMDetection's scripts, by `runner_type = 'DetectionJob'`."""

import time
from contextlib import nullcontext
from pathlib import Path

from mmengine import Config
from mmengine.evaluator import Evaluator
from mmengine.registry import RUNNERS  # The registry that train.py uses.
from mmengine.runner import BaseLoop
from torch import nn

from ..acceleration.self_check.process import prestart_process
from ..compat.logs import install_input_error_hook
from ..jobs.request import Request
from ..jobs.resolve import resolve_test_job, resolve_training_job
from ..jobs.work_dir import lock_work_dir
from ..ops.devices import choose_device
from .runner import SafeRunner


def build_training_runner(request: Request, start_time: float, quiet: bool = False) -> SafeRunner:
    """Read the data and the weights, and build a runner whose model has the data's classes.

    Args:
        start_time: The start of the time limit, as a value of `time.monotonic`.
        quiet: Print only warnings.
    """
    if choose_device(request.config.get("device")).type == "cuda":
        prestart_process()  # The self-check's imports then overlap reading the data.
    work_dir = Path(request.config.work_dir)
    with lock_work_dir(work_dir) if work_dir.exists() else nullcontext():
        job = resolve_training_job(request)
    return SafeRunner.from_job(job, start_time, quiet)


def build_test_runner(request: Request, quiet: bool = False) -> SafeRunner:
    """Read the weights and the data, and build a runner whose model has the checkpoint's classes."""
    return SafeRunner.from_job(resolve_test_job(request), time.monotonic(), quiet)


@RUNNERS.register_module()
class DetectionJob:
    """Replaces the runner in MMDetection's scripts.

    It builds the runner only in `train` or `test`, because the model's config differs between them.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self._start_time = time.monotonic()
        self._test_runner: SafeRunner | None = None

    @classmethod
    def from_cfg(cls, config: Config) -> "DetectionJob":
        install_input_error_hook()
        return cls(Request.from_config(config))

    def train(self) -> nn.Module:
        return build_training_runner(self.request, self._start_time).train()

    def _get_test_runner(self) -> SafeRunner:
        if self._test_runner is None:
            self._test_runner = build_test_runner(self.request)
        return self._test_runner

    def test(self) -> dict:
        return self._get_test_runner().test()

    # The other members of `Runner` that test.py, analyze_results.py and test_robustness.py use.

    build_dataloader = staticmethod(SafeRunner.build_dataloader)

    @property
    def test_evaluator(self) -> Evaluator:
        return self._get_test_runner().test_evaluator

    @property
    def test_loop(self) -> BaseLoop:
        return self._get_test_runner().test_loop

    def set_randomness(self, seed: int) -> None:
        self._get_test_runner().set_randomness(seed)
