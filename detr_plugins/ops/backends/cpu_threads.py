"""Runs Numba kernels on torch's tensors, in torch's OpenMP threads.

Those threads spin for milliseconds after each operator, so other threads would wait for their cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_OpenMPTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# GNU OpenMP's parallel region, which torch links to on Linux.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a NumPy view. NumPy has no bf16, so the kernels take its bits as int16."""
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def run_in_threads(kernel: Callable, calls: Sequence[tuple]) -> None:
    """Call a kernel with each tuple of arguments, on as many threads as torch uses."""
    pending_calls = iter(calls)
    errors = []
    thread_count = torch.get_num_threads()

    def run_pending_calls(_: object) -> None:
        try:
            for arguments in pending_calls:
                kernel(*arguments)
        except BaseException as error:  # An exception cannot propagate through OpenMP.
            errors.append(error)

    if len(calls) == 1 or thread_count == 1:
        run_pending_calls(None)
    elif _gomp_parallel is not None:
        _gomp_parallel(_OpenMPTask(run_pending_calls), None, thread_count, 0)
    else:
        with ThreadPoolExecutor(thread_count) as executor:
            executor.map(run_pending_calls, range(thread_count))
    if errors:
        raise errors[0]
