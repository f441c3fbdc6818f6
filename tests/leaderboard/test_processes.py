"""The called functions are the standard library's, so that their processes start quickly."""

import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import psutil
import pytest

from detr_plugins.leaderboard.execution import list_gpu_environments
from detr_plugins.leaderboard.processes import Outcome, call_in_parallel


def test_failure_or_crash_affects_only_its_call():
    functions = [partial(int, "x"), partial(os._exit, 3), os.getpid, os.getpid]
    outcomes = dict(call_in_parallel(functions, [{}], lambda index: None))
    assert outcomes[0].error.startswith("ValueError: invalid literal")
    assert outcomes[1] == Outcome(error="The process died with exit code 3.")
    assert len({outcomes[2].value, outcomes[3].value, os.getpid()}) == 3


def test_each_gpu_takes_one_call_at_a_time_and_closing_kills_the_rest():
    earlier_children = set(psutil.Process().children())
    get_gpu = partial(os.getenv, "CUDA_VISIBLE_DEVICES")
    environments = [{"CUDA_VISIBLE_DEVICES": gpu_id} for gpu_id in ("5", "7")]
    functions = [partial(time.sleep, 600), get_gpu, get_gpu]
    started_indices = []
    with closing(call_in_parallel(functions, environments, started_indices.append)) as outcomes:
        assert next(outcomes) == (1, Outcome("7"))
        assert started_indices == [0, 1]
        assert next(outcomes) == (2, Outcome("7"))  # The first call still occupies GPU 5.
    new_children = set(psutil.Process().children()) - earlier_children
    assert all("resource_tracker" in child.cmdline()[-1] for child in new_children)


def test_child_exits_when_its_parent_is_killed():
    program = """
import os, signal, time
from functools import partial
from detr_plugins.leaderboard.processes import call_in_parallel
kill_parent = lambda index: os.kill(os.getpid(), signal.SIGKILL)
next(call_in_parallel([partial(time.sleep, 90)], [{}], kill_parent))
"""
    # The pipes close only when the child, which inherits them, has exited too.
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert result.returncode == -9


def test_module_imports_no_framework():
    program = "import sys, detr_plugins.leaderboard.processes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("visible_devices", "gpu_count", "expected_ids"),
    [
        (None, 2, ["0", "1"]),
        ("3, GPU-ab,-1", 2, ["3", "GPU-ab"]),
        ("", 0, [None]),
        (None, 0, [None]),
    ],
)
def test_only_visible_gpus_are_assigned(visible_devices, gpu_count, expected_ids, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    environments = list_gpu_environments()
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in environments] == expected_ids
