"""Checks that need a real GPU. Each raises if it finds a fault."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from detr_plugins.acceleration.self_check.check_runner import clear_cached_results
from detr_plugins.acceleration.self_check.fallback import select_verified_plan
from detr_plugins.acceleration.tuned_prediction import (
    CAPTURE_CALL_COUNT,
    MAX_CAPTURED_SHAPES,
    TunedPrediction,
)
from detr_plugins.compat.distributed import single_rank_process_group, wrap_in_ddp

from .contenders import Contender, make_batch
from .context import COCO_INPUT_SIZE, DEVICE, HEADLINE_CONFIG, BenchmarkContext, Measurement
from .steps import make_training_steps
from .timing import measure_ms

ROOT = Path(__file__).parents[2]


def _check_loss_is_stable(step: Callable[[], dict[str, float]]) -> float:
    first_loss, _, last_loss = (step()["loss"] for _ in range(3))
    if not last_loss < 1.1 * first_loss:
        raise AssertionError(f"The loss went from {first_loss} to {last_loss}.")
    return last_loss


def run_self_check_in_ddp(context: BenchmarkContext) -> Iterator[Measurement]:
    with context.lock_machine(exclusive=False), single_rank_process_group(DEVICE):
        contender = Contender(context, "ours", HEADLINE_CONFIG)
        wrapped = wrap_in_ddp(contender.model)
        start = time.monotonic()
        clear_cached_results()
        if select_verified_plan(contender.plan, wrapped) != contender.plan:
            raise AssertionError("The self-check failed.")
        yield Measurement(
            "Self-check in DDP, on a busy machine", "ours", time.monotonic() - start, "s"
        )
        loss = _check_loss_is_stable(
            contender.make_training_step(make_batch(2, context.scale_size(COCO_INPUT_SIZE), 7))
        )
        yield Measurement("Loss after three steps in DDP", "ours", loss, "")


def check_short_last_batch(context: BenchmarkContext) -> Iterator[Measurement]:
    with context.lock_machine(exclusive=False):
        contender = Contender(context, "ours", HEADLINE_CONFIG, steps=1)
        for batch_size, box_count in ((8, 7), (5, 7), (8, 150)):
            _check_loss_is_stable(
                contender.make_training_step(
                    make_batch(batch_size, context.scale_size(COCO_INPUT_SIZE), box_count)
                )
            )
            row = f"Memory reserved after batch {batch_size} with {box_count} boxes"
            yield Measurement(row, "ours", torch.cuda.max_memory_reserved() / 2**30, "GiB")


def check_full_graph_cache(context: BenchmarkContext) -> Iterator[Measurement]:
    """Check that no graph replay touches memory that `empty_cache` has released."""
    with context.lock_machine(exclusive=False):
        contender = Contender(context, "ours", HEADLINE_CONFIG)
        predict = TunedPrediction(contender.model, contender.plan)
        batches = [
            make_batch(1, (64, 64 + n), 0)
            for n in range(2 if context.is_smoke_test else MAX_CAPTURED_SHAPES + 4)
        ]
        for batch in batches:
            for _ in range(CAPTURE_CALL_COUNT):
                predict(batch)
        expected_scores = predict(batches[0])[0].pred_instances.scores
        torch.cuda.empty_cache()
        canaries = [torch.full((2**20,), torch.nan, device=DEVICE) for _ in range(64)]
        torch.testing.assert_close(predict(batches[0])[0].pred_instances.scores, expected_scores)
        if not all(canary.isnan().all() for canary in canaries):
            raise AssertionError("A replay wrote into memory that it does not own.")
        yield Measurement("Graphs that outlived empty_cache()", "ours", len(predict.runner), "")


def check_family(context: BenchmarkContext, name: str, case: str) -> Iterator[Measurement]:
    """Time a family's self-check and step, with the execution plan of a short run."""
    with context.lock_machine(exclusive=False):
        contender, start = Contender(context, "ours", name, steps=1), time.monotonic()
        passed = select_verified_plan(contender.plan, contender.model) == contender.plan
        yield Measurement(
            f"Self-check, on a busy machine: {name}", "ours", time.monotonic() - start, "s"
        )
        ((row, step),) = make_training_steps(context, contender, name, case).items()
        _check_loss_is_stable(step)
    with context.lock_machine(exclusive=True):
        yield Measurement(
            row, "ours uncompiled", measure_ms(step, 0 if context.is_smoke_test else 0.4), "ms"
        )
    yield Measurement(
        f"{row}, memory", "ours uncompiled", torch.cuda.max_memory_reserved() / 2**30, "GiB"
    )
    if not passed:
        raise AssertionError(f"The self-check of {name} failed.")


def run_gpu_tests(context: BenchmarkContext) -> Iterator[Measurement]:
    with context.lock_machine(exclusive=False):
        start, worker_count = time.monotonic(), "0" if context.is_smoke_test else "4"
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-m",
            "gpu",
            "-n",
            worker_count,
        ]
        subprocess.run(command, cwd=ROOT, check=True)
        yield Measurement("GPU tests, on a busy machine", "ours", time.monotonic() - start, "s")
