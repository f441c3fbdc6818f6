"""Running the functions of `mock_gpu.scenarios` in a process that sees the mock GPU."""

import json
import sys

from ..mock_gpu.build import find_missing_requirement, get_environment
from .dependencies import skip_or_fail
from .runs import run_process

RESULT_PREFIX = "RESULT "


def run_on_mock_gpu(gpu, calls, memory_mib=None):
    """Return the result of each call, which is a function's name and its arguments."""
    if requirement := find_missing_requirement():
        skip_or_fail(requirement)
    command = [sys.executable, "-m", "tests.mock_gpu.scenarios", json.dumps(calls)]
    lines = run_process(*command, **get_environment(gpu, memory_mib)).stdout.splitlines()
    results = [
        json.loads(line.removeprefix(RESULT_PREFIX))
        for line in lines
        if line.startswith(RESULT_PREFIX)
    ]
    assert [result["illegal_calls"] for result in results] == [0] * len(calls)
    return results
