"""A machine-wide lock for benchmark processes. It does not import detr_plugins, as peers use it."""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def register_background_process(scratch: Path) -> None:
    """Let this process group compile without a lock. It is paused whenever another one measures."""
    (scratch / f"{os.getpgrp()}.background").touch()


def _signal_background_processes(scratch: Path, signal_number: int) -> None:
    for path in scratch.glob("*.background"):
        if int(path.stem) != os.getpgrp():
            with suppress(ProcessLookupError):
                os.killpg(int(path.stem), signal_number)


@contextmanager
def lock_machine(scratch: Path, exclusive: bool) -> Iterator[None]:
    """Processes build and compile under shared locks, and measure under an exclusive one."""
    with (scratch / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        try:
            if exclusive:
                _signal_background_processes(scratch, signal.SIGSTOP)
            yield
        finally:
            if exclusive:
                _signal_background_processes(scratch, signal.SIGCONT)
