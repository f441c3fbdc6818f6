"""A bounded queue of background tasks, which lets drawing and encoding overlap with the model."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class TaskQueue:
    """Starts tasks in the order of their submission, on at most `thread_count` threads.

    `submit` blocks while more than `capacity` tasks are pending, which bounds the memory. Leaving
    the `with` block waits for all tasks. A task's error is raised by `submit` or on leaving the
    block, and the tasks that have not started by then are skipped.
    """

    def __init__(self, capacity: int, thread_count: int = 4) -> None:
        self._capacity = capacity
        self._executor = ThreadPoolExecutor(thread_count)
        self._pending: deque[Future] = deque()
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._executor.shutdown()
        if error_type is None:
            self._wait_for_tasks(max_pending_count=0)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        future = self._executor.submit(self._run_task, function, *arguments)
        self._pending.append(future)
        self._wait_for_tasks(self._capacity)
        return future

    def _run_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._error is not None:
            raise self._error
        try:
            return function(*arguments)
        except BaseException as error:
            self._error = error
            raise

    def _wait_for_tasks(self, max_pending_count: int) -> None:
        while len(self._pending) > max_pending_count:
            self._pending.popleft().result()
