"""Running parity checks in another process, and caching their results.

A failed capture or an illegal address corrupts its process's CUDA context, and a kernel can hang.
"""

import hashlib
import json
import pickle
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import mmcv
import torch
from mmengine.logging import print_log
from torch import nn
from torch.utils import collect_env

from ...errors import InputError, summarize_error
from ...files import hash_files
from ...ops.backends import find_unsupported_reason
from ...ops.devices import describe_hardware
from ...outputs import OutputType, write_text
from ..attention_backends import AttentionShape, describe_mmcv_attention
from ..cuda_graphs import WARM_UP_LOCK
from ..execution_plan import Component, ExecutionPlan
from .process import run_task

CHECK_TIMEOUT_SECONDS = 480  # Longer than compilation, shorter than the DDP timeout.
# The process prints one line for each check that passes, and then one if a check fails.
PASSED_LINE = "self-check: passed"
MISMATCH_PREFIX = "self-check: mismatch "
ERROR_PREFIX = "self-check: error "
MODEL_FREE_COMPONENTS = (
    Component.ATTENTION,
    Component.ASSIGNMENT,
    Component.NORMS,
    Component.RESIZE,
)


class Check(NamedTuple):
    component: Component
    plan: ExecutionPlan  # With only the features that this check uses.


@dataclass
class CheckTask:
    checks: list[Check]
    device: torch.device
    attention_shapes: list[AttentionShape]
    model: nn.Module | None
    uses_ddp: bool
    batch_shape: tuple[int, int, int] | None = None  # A typical batch size, height and width.


class CheckFailure(NamedTuple):
    component: Component
    error: str


class TaskResult(NamedTuple):
    passed_count: int  # Of the task's checks, in order.
    error: str = ""  # Why the next check failed.
    is_mismatch: bool = False  # Other errors may be transient: a full or busy GPU, or a timeout.


def _get_cache_directory() -> Path:
    return Path(torch.hub.get_dir()).parent / "detr_plugins" / "self_check"


def clear_cached_results() -> None:
    shutil.rmtree(_get_cache_directory(), ignore_errors=True)


@cache
def describe_device(device: torch.device) -> dict[str, str]:
    """Return everything that a check's result depends on, apart from the model and the plan."""
    source_paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    description = {
        "device": describe_hardware(device),
        "torch": str(torch.__version__),
        "detr-plugins source": hash_files(*source_paths)[:12],
        "mmcv": f"{mmcv.__version__}, {describe_mmcv_attention(device.type)}",
    }
    if device.type == "cuda":
        description["driver"] = str(collect_env.get_nvidia_driver_version(collect_env.run))
        description["cuDNN"] = str(torch.backends.cudnn.version())
        description["Triton"] = (
            find_unsupported_reason("triton", "cuda") or import_module("triton").__version__
        )
    return description


def _get_cache_path(check: Check, task: CheckTask) -> Path:
    key: list[object] = [describe_device(task.device), check, task.attention_shapes]
    if check.component not in MODEL_FREE_COMPONENTS and task.model is not None:
        key.append(task.model)
        if check.plan.tuned_step:
            key.append(task.uses_ddp)
            key.append([parameter.requires_grad for parameter in task.model.parameters()])
    return _get_cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


class CheckRunner:
    """Runs the checks of one model, each at most once. Only passes and mismatches go to disk."""

    def __init__(self) -> None:
        self._errors: dict[Path, str | None] = {}  # By cache path. None means a pass.

    def find_first_failure(self, task: CheckTask) -> CheckFailure | None:
        """Return the first failure, after running the checks that have no result yet."""
        cache_paths = {check: _get_cache_path(check, task) for check in task.checks}
        for check, path in cache_paths.items():
            with suppress(OSError, ValueError):
                self._errors[path] = json.loads(path.read_bytes())
            if error := self._errors.get(path):
                return CheckFailure(check.component, error)
        pending_checks = [check for check, path in cache_paths.items() if path not in self._errors]
        if not pending_checks:
            return None
        components = ", ".join(dict.fromkeys(check.component for check in pending_checks))
        print_log(f"Checking these once on this device: {components}.", "current")
        result = _run_in_subprocess(replace(task, checks=pending_checks))
        for check in pending_checks[: result.passed_count]:
            self._save_result(cache_paths[check], None)
        if result.passed_count == len(pending_checks):
            return None
        failed_check = pending_checks[result.passed_count]
        self._errors[cache_paths[failed_check]] = result.error
        if result.is_mismatch:
            self._save_result(cache_paths[failed_check], result.error)
        return CheckFailure(failed_check.component, result.error)

    def _save_result(self, path: Path, error: str | None) -> None:
        self._errors[path] = error
        with suppress(OSError, InputError):  # Without a writable cache, each run checks again.
            write_text(path, json.dumps(error), OutputType.CACHE)


def _run_in_subprocess(task: CheckTask) -> TaskResult:
    model_free_checks = [check for check in task.checks if check.component in MODEL_FREE_COMPONENTS]
    if model_free_checks == task.checks:
        task = replace(task, model=None)
    with tempfile.TemporaryDirectory() as directory:
        task_path = Path(directory, "task.pickle")
        try:
            with WARM_UP_LOCK:
                torch.save(task, task_path)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            result = TaskResult(0)
            if model_free_checks:
                result = _run_in_subprocess(replace(task, checks=model_free_checks))
            pickling_error = (
                f"the model cannot be sent to another process: {summarize_error(error)}"
            )
            return result._replace(error=result.error or pickling_error)
        exit_status, output = run_task(task_path, CHECK_TIMEOUT_SECONDS)
    return _parse_output(output, exit_status, len(task.checks))


def _parse_output(output: str, exit_status: int | None, check_count: int) -> TaskResult:
    lines = output.splitlines()
    passed_count = lines.count(PASSED_LINE)
    for line in lines:
        if line.startswith(MISMATCH_PREFIX):
            return TaskResult(passed_count, line.removeprefix(MISMATCH_PREFIX), is_mismatch=True)
        if line.startswith(ERROR_PREFIX):
            return TaskResult(passed_count, line.removeprefix(ERROR_PREFIX))
    if passed_count == check_count:
        return TaskResult(passed_count)
    if exit_status is None:
        return TaskResult(passed_count, f"it timed out after {CHECK_TIMEOUT_SECONDS} s")
    return TaskResult(passed_count, f"its process exited with status {exit_status}")
