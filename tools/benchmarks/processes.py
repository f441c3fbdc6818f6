"""Run commands concurrently, until a deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress


def run_concurrently(
    commands: Mapping[str, Sequence[str]], deadline: float | None
) -> dict[str, str]:
    """Return the reason for each failure, by name. `deadline` is a `time.monotonic` value."""
    if deadline is not None and time.monotonic() >= deadline:
        return dict.fromkeys(commands, "not started")
    processes = {
        name: subprocess.Popen(command, start_new_session=True)
        for name, command in commands.items()
    }
    failures = {}
    try:
        for name, process in processes.items():
            try:
                if process.wait(None if deadline is None else max(deadline - time.monotonic(), 0)):
                    failures[name] = "failed"
            except subprocess.TimeoutExpired:
                failures[name] = "timed out"
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its children too.
            process.wait()
    return failures
