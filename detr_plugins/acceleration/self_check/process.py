"""The process that runs the self-check. It can start early, so that its imports overlap other work."""

import os
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from pathlib import Path

COMMAND = [sys.executable, "-W", "ignore", "-m", "detr_plugins.acceleration.self_check"]

_idle_processes: list[subprocess.Popen] = []
_running_processes: set[subprocess.Popen] = set()
_cancelled = threading.Event()
# A forked child must not kill its parent's processes when it exits.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running_processes.clear)


def _start_process() -> subprocess.Popen:
    """Start a process that waits for a task's path on its standard input."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # For the user's modules.
    return subprocess.Popen(
        COMMAND,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
    )


def prestart_process() -> None:
    if not _idle_processes:
        _idle_processes.append(_start_process())


def stop_idle_process() -> None:
    """End a prestarted process that was not needed, because every result was cached."""
    while _idle_processes:
        with _idle_processes.pop() as process:
            process.kill()


def cancel_tasks() -> None:
    """Make `run_task` raise `CancelledError` in every thread from now on. Call it only at exit."""
    _cancelled.set()
    for process in list(_running_processes):
        process.kill()


def raise_if_cancelled() -> None:
    if _cancelled.is_set():
        raise CancelledError


def run_task(task_path: Path, timeout_seconds: float) -> tuple[int | None, str]:
    """Return the exit status, which is None after a timeout, and the output."""
    with _idle_processes.pop() if _idle_processes else _start_process() as process:
        _running_processes.add(process)
        try:
            raise_if_cancelled()
            output, _ = process.communicate(os.fsencode(task_path), timeout_seconds)
            status = process.returncode
        except subprocess.TimeoutExpired as timeout:
            output = timeout.output or b""
            status = None
        finally:
            process.kill()
            _running_processes.discard(process)
    raise_if_cancelled()
    return status, output.decode(errors="replace")
