"""The host's part of the GPU path, on the mock GPU. Each row fails above its limit.

Times are CPU times of the main thread. Their limits are for a 2 GHz Xeon, and are scaled by the time
that SciPy takes for a fixed assignment on this processor.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor.async_compile import AsyncCompile

from detr_plugins.acceleration import tuning_hook
from detr_plugins.acceleration.tuned_prediction import CAPTURE_CALL_COUNT
from detr_plugins.acceleration.tuned_step import TunedStep
from detr_plugins.jobs.request import Request
from detr_plugins.ops.assignment import solve_assignment
from detr_plugins.training.detection_job import build_training_runner
from detr_plugins.training.ema import WarmAverage
from tests.mock_gpu.prediction import build_predictor, pass_self_check
from tests.mock_gpu.runtime import get_count, replace_cudnn

from .contenders import Contender, make_batch
from .context import DEVICE, BenchmarkContext, Measurement
from .rfdetr_training import make_training_config
from .steps import CASES

XEON_SCIPY_MS = 9.5
# By config, batch size and boxes in an image.
HOST_MS_LIMITS = {
    ("rf_detr_nano", 4, 14): 2,
    ("rf_detr_nano", 4, 100): 2,
    ("rf_detr_nano", 32, 14): 5,
    ("dfine_s", 32, 14): 5,
}
DEFAULT_HOST_MS_LIMIT = 5
COMPILED_KERNEL_LIMITS = {"rf_detr_nano": 2268 // 2, "dfine_s": 5003 // 2}
PREDICTOR_CONFIGS = ("rf_detr_nano", "dfine_s", "deformable_detr_r50")
PREDICTOR_MS_LIMITS = {(480, 640): 0.7, (1080, 1920): 2}  # By the array's height and width.
LONGEST_CALL_SECONDS = 1


def measure_thread_ms(call: Callable[[], object], count: int = 31) -> float:
    durations = []
    for _ in range(count):
        start = time.thread_time()
        call()
        durations.append(time.thread_time() - start)
    return 1e3 * statistics.median(durations)


def measure_processor_slowdown() -> float:
    """Return this processor's time over the Xeon's, for RF-DETR's assignment at batch 4."""
    generator = torch.Generator().manual_seed(0)
    targets = torch.rand(1, 4, 14, 1, 4, generator=generator)
    queries = torch.rand(39, 4, 1, 300, 5, generator=generator)
    costs = 5 * (targets - queries[..., :4]).abs().sum(-1) + 2 * queries[..., 4]
    return (
        measure_thread_ms(lambda: solve_assignment(costs, torch.full((4,), 14)), 9) / XEON_SCIPY_MS
    )


def check_limits(measurements: list[tuple[Measurement, float]]) -> Iterator[Measurement]:
    """Yield all figures, and then raise if any is above its limit."""
    yield from (measurement for measurement, _ in measurements)
    excesses = [
        f"{measurement.row}: {measurement.value:.4g} > {limit:.4g}"
        for measurement, limit in measurements
        if measurement.value > limit
    ]
    if excesses or get_count("illegal_calls"):
        raise AssertionError(
            f"Above the limit: {excesses}. Illegal calls: {get_count('illegal_calls')}."
        )


def _build_step(context: BenchmarkContext, name: str, step_count: int) -> TunedStep:
    replace_cudnn()
    ours = Contender(context, "ours", name, step_count)
    return TunedStep(ours.model, ours.plan, ours.wrapper, WarmAverage(ours.model).moving_average)


def measure_step(context: BenchmarkContext, name: str, case: str) -> Iterator[Measurement]:
    """Measure a short run's step, at the family's usual batch and at those with limits of their own."""
    ((usual_batch_size, size, usual_box_count),) = CASES[case]
    step = _build_step(context, name, step_count=1)
    limits = {key[1:]: limit for key, limit in HOST_MS_LIMITS.items() if key[0] == name}
    limits = limits or {(usual_batch_size, usual_box_count): DEFAULT_HOST_MS_LIMIT}
    measurements = []
    for (batch_size, box_count), limit in limits.items():
        batch = make_batch(batch_size, context.scale_size(size), box_count, masks="masks" in case)
        captured_before = get_count("captured_launches")
        for _ in range(3):
            step(batch)
        kernel_count = get_count("captured_launches") - captured_before
        before = {counter: get_count(counter) for counter in ("synchronizations", "graph_launches")}
        step(batch)
        wait_count, graph_count = (get_count(counter) - count for counter, count in before.items())
        host_ms = measure_thread_ms(partial(step, batch))
        row = f"Mock GPU: {name}, batch {batch_size}, {box_count} boxes"
        measurements += [
            (Measurement(f"{row}, waits for the running step", "ours", wait_count, ""), 0),
            (Measurement(f"{row}, graphs", "ours", graph_count, ""), 1),
            (
                Measurement(f"{row}, host time", "ours", host_ms, "ms"),
                limit * measure_processor_slowdown(),
            ),
            (Measurement(f"{row}, kernels uncompiled", "ours", kernel_count, ""), math.inf),
        ]
    yield from check_limits(measurements)


def _measure_call_seconds(call: Callable[[], object]) -> float:
    """Return the CPU time of all threads, which includes a wait for the self-check's thread."""
    start = time.process_time()
    call()
    return time.process_time() - start


def measure_predictor(context: BenchmarkContext, name: str) -> Iterator[Measurement]:
    """Measure calls on an array, from the start of the self-check until graphs are replayed."""
    replace_cudnn()
    predictor = build_predictor(name)
    calls = {
        size: partial(predictor, np.ones((*size, 3), np.uint8)) for size in PREDICTOR_MS_LIMITS
    }
    first_call = next(iter(calls.values()))
    first_call()
    durations = []
    with pass_self_check(context.scratch_directory / f"cache_{name}"):
        while not predictor.engine.plan.prediction_graphs:
            durations.append(_measure_call_seconds(first_call))
            time.sleep(0.1)  # A camera at 10 frames a second.
    slowdown = measure_processor_slowdown()
    measurements = []
    for (height, width), call in calls.items():
        durations += [_measure_call_seconds(call) for _ in range(CAPTURE_CALL_COUNT)]
        row = f"Mock GPU: {name}, host time of a call on a {width}×{height} array"
        measurement = Measurement(row, "ours", measure_thread_ms(call, 101), "ms")
        measurements.append((measurement, PREDICTOR_MS_LIMITS[height, width] * slowdown))
    row = f"Mock GPU: {name}, the longest call after the first"
    limit = LONGEST_CALL_SECONDS * slowdown
    measurements.append((Measurement(row, "ours", max(durations), "s"), limit))
    yield from check_limits(measurements)


def count_compiled_kernels(
    context: BenchmarkContext, name: str, case: str
) -> Iterator[Measurement]:
    """Inductor schedules the kernels, and each is then replaced by a fill, which needs no build."""
    ((batch_size, size, _),) = CASES[case]
    scalar = torch.zeros(1, device=DEVICE)
    kernel = SimpleNamespace(run=lambda *_, **__: scalar.zero_())
    with (
        patch.object(AsyncCompile, "triton", lambda *_, **__: kernel),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        _build_step(context, name, step_count=10**6)(
            make_batch(batch_size, context.scale_size(size), 14)
        )
    measurement = Measurement(
        f"Mock GPU: {name}, kernels in a long run", "ours", get_count("captured_launches"), ""
    )
    yield from check_limits([(measurement, COMPILED_KERNEL_LIMITS[name])])


def measure_feeding(context: BenchmarkContext, batch_size: int) -> Iterator[Measurement]:
    """Time all that the training process does in a real run: receiving, pinning, hooks and the step."""
    replace_cudnn()
    stopwatch = {"warm_up": 20, "steps": 1280 // batch_size}
    directory = context.scratch_directory / f"feeding_{batch_size}"
    config = make_training_config(context, directory, batch_size, True, stopwatch)
    config.merge_from_dict(
        {"default_hooks.tuning.compile": False, "train_dataloader.num_workers": 2}
    )
    runner = build_training_runner(Request.from_config(config), time.monotonic(), quiet=True)
    hook: Any = next(hook for hook in runner.hooks if hasattr(hook, "stopwatch"))
    # The self-check needs values, which the mock lacks.
    with (
        patch.object(tuning_hook, "select_verified_plan", lambda plan, *_, **__: plan),
        suppress(SystemExit),
        redirect_stdout(None),
    ):
        runner.train()
    for clock, name in (
        ("main_thread_seconds", "its main thread"),
        ("process_seconds", "all threads on one core"),
    ):
        rate = batch_size / hook.stopwatch.readings[clock]
        yield Measurement(
            f"Mock GPU: training process at batch {batch_size}, {name}", "ours", rate, "images/s"
        )
