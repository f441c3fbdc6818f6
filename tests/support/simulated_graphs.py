"""CUDA graphs simulated on a CPU, so that CI tests what is captured and replayed.

As on a GPU, a capture changes no tensor, a replay repeats the same operators on the same memory with
no Python, and nothing may synchronize with the host. Streams, kernels and the pool are not modeled.
"""

import sys
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from detr_plugins.acceleration import cuda_graphs
from detr_plugins.acceleration.cuda_graphs import CudaGraphRunner
from detr_plugins.acceleration.rewrites import compute_model
from detr_plugins.acceleration.self_check import check_runner
from detr_plugins.ops import assignment
from detr_plugins.ops.backends.scipy_assignment import solve_assignment

from .forks import run_in_fork

TRITON_ASSIGNMENT_MODULE = "detr_plugins.ops.backends.triton_assignment"
aten = torch.ops.aten
SYNCHRONIZING_OPERATORS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)


def _list_tensors(values):
    return [leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, torch.Tensor)]


def _get_storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


def _list_mutated_tensors(operator, args, kwargs):
    if "batch_norm" in str(operator):  # Its schema does not mark the running statistics.
        return _list_tensors([args, kwargs])
    parameters = operator._schema.arguments
    arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    mutated_arguments = [
        arguments.get(parameter.name)
        for parameter in parameters
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return _list_tensors(mutated_arguments)


class ForbidSynchronization(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in SYNCHRONIZING_OPERATORS:
            raise RuntimeError("called a synchronizing CUDA operation")
        return operator(*args, **(kwargs or {}))


class SimulatedGraph(ForbidSynchronization):
    """Replaces `torch.cuda.CUDAGraph`."""

    def capture_begin(self, *_, **__):
        self._calls = []
        self._saved_storages = {}
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in _list_mutated_tensors(operator, args, kwargs):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._saved_storages:
                self._saved_storages[storage.data_ptr()] = (storage, storage.clone())
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        self._calls.append((operator, args, kwargs, _list_tensors(result)))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)

    def undo_mutations(self):
        for storage, saved_storage in self._saved_storages.values():
            storage.copy_(saved_storage)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, captured_outputs in self._calls:
                outputs = _list_tensors(operator(*args, **kwargs))
                for captured_output, output in zip(captured_outputs, outputs, strict=True):
                    if _get_storage_address(captured_output) != _get_storage_address(output):
                        captured_output.untyped_storage().copy_(output.untyped_storage())


def _run_task_in_fork(fault_name, task_path, timeout_seconds):
    from .fault_injection import run_self_check_with_fault

    log_path = task_path.with_name("log")
    exit_status = run_in_fork(
        run_self_check_with_fault, fault_name, task_path, log_path, timeout_seconds=timeout_seconds
    )
    return exit_status, log_path.read_text()


def simulate_cuda_graphs(monkeypatch, fault_name=None):
    """Capture graphs on a CPU from now on, in the self-check's process too.

    `fault_name` is a function of `fault_injection`, which only that process calls.
    """
    capture_function = CudaGraphRunner._capture
    sync_debug_stack = ExitStack()

    def capture_without_side_effects(self, *arguments):
        capture = capture_function(self, *arguments)
        # Undone only now, because each graph reads the previous one's results.
        for replay in reversed(capture.stages[::2]):
            replay.__self__.undo_mutations()
        return capture

    def set_sync_debug_mode(mode):
        if mode == "error":
            sync_debug_stack.enter_context(ForbidSynchronization())
        else:
            sync_debug_stack.close()

    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    # The graph sees the operator as one call, so SciPy can do the kernel's work inside it.
    monkeypatch.setattr(assignment, "find_unsupported_reason", lambda backend, device_type: None)
    monkeypatch.setattr(assignment, "_choose_verified_backend", lambda device: "scipy")
    monkeypatch.setitem(
        sys.modules, TRITON_ASSIGNMENT_MODULE, SimpleNamespace(solve_assignment=solve_assignment)
    )
    monkeypatch.setattr(compute_model, "has_onednn", lambda dtype: False)  # As on a GPU.
    monkeypatch.setattr(check_runner, "run_task", partial(_run_task_in_fork, fault_name))
    monkeypatch.setattr(CudaGraphRunner, "_capture", capture_without_side_effects)
    monkeypatch.setattr(CudaGraphRunner, "_use_capture_stream", lambda self: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", set_sync_debug_mode)
