"""Capturing a function as CUDA graphs, and replaying it."""

import gc
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..compat.allocators import use_expandable_gpu_memory
from ..compat.logs import log_warning

STREAM_POOL_SIZE = 32  # torch allocates this many streams, round-robin.
# A warm-up makes synchronizations raise in all threads, so a background copy to the host holds this.
WARM_UP_LOCK = threading.Lock()


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class _Capture(NamedTuple):
    stages: list[Callable[[], object]]  # Graph replays, and the host's callbacks between them.
    result: Any


class CudaGraphRunner:
    """Captures a function once for each key and then replays it, or calls it if not `enabled`.

    All graphs share one memory pool, because one function runs at a time. No graph is ever
    destroyed: from torch 2.14, that frees the cuBLAS workspace of all the others on its stream.
    """

    _instances: ClassVar["weakref.WeakSet[CudaGraphRunner]"] = weakref.WeakSet()

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        self.enabled = enabled
        self.is_warming_up = False
        self._captures: dict[Hashable, _Capture] = {}
        self._storage: dict[Hashable, Tensor] = {}
        self._pool: Any = None
        self._capture_stream: Any = None
        self._open_graph: Any = None
        self._open_stages: list[Callable[[], object]] = []
        if device.type == "cuda":
            self._upload_stream = torch.cuda.Stream(device)
        if device.type == "cuda" and enabled:
            use_expandable_gpu_memory()
            self._pool = torch.cuda.graph_pool_handle()
            self._reserve_stream()

    def _reserve_stream(self) -> None:
        """Take a stream that no other runner captures on, as its graphs may be destroyed first."""
        reserved_streams = [runner._capture_stream for runner in self._instances]
        for _ in range(STREAM_POOL_SIZE):
            self._capture_stream = torch.cuda.Stream(self.device)
            if self._capture_stream not in reserved_streams:
                self._instances.add(self)
                return
        self.enabled = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captures

    def __len__(self) -> int:
        return len(self._captures)

    def get_buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor at a fixed address. Shapes within a power of two share the memory."""
        element_count = math.prod(shape)
        exponent = element_count.bit_length()
        key = (name, dtype, exponent)
        if key not in self._storage:
            self._storage[key] = torch.empty(2**exponent, dtype=dtype, device=self.device)
        return self._storage[key][:element_count].view(shape)

    def copy_to_buffer(self, name: str, tensor: Tensor) -> Tensor:
        """Copy a device tensor to a fixed address: an input before a replay, or a result in one."""
        return self.get_buffer(name, tensor.shape, tensor.dtype).copy_(tensor)

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy `tensors` to the device on a second stream, which overlaps the running graph."""
        if all(tensor.device == self.device for tensor in tensors):
            return list(tensors)
        main_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._upload_stream):
            uploaded = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
        main_stream.wait_stream(self._upload_stream)
        for tensor in uploaded:
            tensor.record_stream(main_stream)
        return uploaded

    def run[Result](self, key: Hashable, function: Callable[[], Result]) -> Result:
        """Return the result of `function`, whose tensors must be buffers of this runner.

        Only the first function is warmed up, so that libraries can compile and allocate, which they
        cannot do during a capture. A later warm-up, outside the pool, would double the memory.
        """
        if self.enabled and not self._captures:
            self._warm_up(function)
        if not self.enabled:
            return function()
        if key not in self._captures:
            self._captures[key] = self._capture(function)
        stages, result = self._captures[key]
        for stage in stages:
            stage()
        return result

    def run_on_host(self, callback: Callable[[], object]) -> None:
        """Within a function, cut the graph, so that every replay calls `callback` at this point.

        Neither the warm-up nor the capture calls it, so it may communicate with other ranks.
        """
        if self._open_graph is not None:
            self._end_graph()
            self._open_stages.append(callback)
            self._begin_graph()
        elif not self.is_warming_up:
            callback()

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        main_stream = torch.cuda.current_stream(self.device)
        self._capture_stream.wait_stream(main_stream)
        with torch.cuda.stream(self._capture_stream):
            yield
        main_stream.wait_stream(self._capture_stream)

    def _warm_up(self, function: Callable[[], object]) -> None:
        self.is_warming_up = True
        with WARM_UP_LOCK, self._use_capture_stream(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            try:
                function()
                torch.cuda.set_sync_debug_mode("error")  # A failed capture is unrecoverable.
                function()
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                self.enabled = False
                log_warning(
                    "This model synchronizes with the host, so it runs without CUDA graphs."
                )
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self.is_warming_up = False
        gc.collect()

    def _begin_graph(self) -> None:
        self._open_graph = torch.cuda.CUDAGraph()
        # The mode is relaxed because the loader's thread pins memory meanwhile.
        self._open_graph.capture_begin(self._pool, capture_error_mode="relaxed")

    def _end_graph(self) -> None:
        graph = self._open_graph
        self._open_graph = None
        graph.capture_end()
        self._open_stages.append(graph.replay)

    def _capture(self, function: Callable[[], object]) -> _Capture:
        torch.cuda.empty_cache()  # The pool cannot use what eager passes have left in the cache.
        self._open_stages = []
        with self._use_capture_stream(), torch.compiler.set_stance("eager_on_recompile"):
            self._begin_graph()
            try:
                result = function()
            finally:
                self._end_graph()
        return _Capture(self._open_stages, result)


class Readback:
    """An asynchronous copy to the host. Reading it does not wait for work that is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.detach().to("cpu", non_blocking=True, copy=True)
        self._event = None
        if tensor.is_cuda:
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    @property
    def is_pending(self) -> bool:
        """Whether the copy is on a GPU, and `wait` has not returned yet."""
        return self._event is not None

    def block_current_stream(self) -> None:
        """Make later work on the current stream, but not the host, wait for this copy."""
        if (event := self._event) is not None:
            event.wait(torch.cuda.current_stream(event.device))

    def wait(self) -> Tensor:
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None
        return self._host_tensor
