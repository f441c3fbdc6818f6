"""Calls functions in new processes. It imports no framework, so a child can first select its GPU."""

import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from multiprocessing import get_context, parent_process, set_start_method
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import Any, NamedTuple

from ..errors import InputError


class Outcome(NamedTuple):
    """A call's return value, or the description of its failure."""

    value: Any = None
    error: str | None = None


class SubprocessError(Exception):
    """A call in another process failed. The message describes the original error."""


def describe_error(error: Exception) -> str:
    """Return the message of `error`, after its type unless the message is written for users."""
    if isinstance(error, (InputError, SubprocessError)):
        return str(error)
    return f"{type(error).__name__}: {error}"


def capture_outcome(function: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(function())
    except Exception as error:  # One failure must not stop the other calls.
        return Outcome(error=describe_error(error))


def _exit_with_parent() -> None:
    parent = parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_child(pickled_function: bytes, environment: Mapping[str, str], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl+C, the parent kills this process.
    Thread(target=_exit_with_parent, daemon=True).start()
    set_start_method(None, force=True)  # As in a new interpreter. Otherwise mmengine warns.
    os.environ.update(environment)  # Before unpickling, whose imports initialize the CUDA driver.
    sender.send(capture_outcome(pickle.loads(pickled_function)))


class _Subprocess:
    """One call of `function`, in a new process whose environment is updated with `environment`."""

    def __init__(self, function: Callable[[], Any], environment: Mapping[str, str]) -> None:
        context = get_context("spawn")
        self.environment = environment
        self.receiver, sender = context.Pipe(duplex=False)
        arguments = pickle.dumps(function), environment, sender
        self._process = context.Process(target=_run_child, args=arguments)
        with sender:
            self._process.start()

    def wait_for_outcome(self) -> Outcome:
        try:
            outcome = self.receiver.recv()
        except EOFError:
            outcome = None
        self._process.join()
        exit_code = self._process.exitcode
        return outcome or Outcome(error=f"The process died with exit code {exit_code}.")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.receiver.close()


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the result of the call, or raise `SubprocessError`."""
    with closing(_Subprocess(partial(function, *arguments), {})) as subprocess:
        outcome = subprocess.wait_for_outcome()
    if outcome.error is not None:
        raise SubprocessError(outcome.error)
    return outcome.value


def call_in_parallel(
    functions: Sequence[Callable[[], Any]],
    environments: Sequence[Mapping[str, str]],
    on_start: Callable[[int], object],
) -> Generator[tuple[int, Outcome]]:
    """Call each function in a new process, and yield its index and outcome when it ends.

    Each of `environments` serves one process at a time. `on_start` receives a function's index.
    Closing the generator kills the processes that are still running.
    """
    pending_indices = deque(range(len(functions)))
    free_environments = deque(environments)
    running: dict[Any, tuple[int, _Subprocess]] = {}  # By receiver.
    try:
        while pending_indices or running:
            while pending_indices and free_environments:
                index = pending_indices.popleft()
                subprocess = _Subprocess(functions[index], free_environments.popleft())
                running[subprocess.receiver] = index, subprocess
                on_start(index)
            for receiver in wait(list(running)):
                index, subprocess = running.pop(receiver)
                with closing(subprocess):
                    outcome = subprocess.wait_for_outcome()
                free_environments.append(subprocess.environment)
                yield index, outcome
    finally:
        for _, subprocess in running.values():
            subprocess.close()
