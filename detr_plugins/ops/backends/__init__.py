"""Which deformable attention backends can run on this machine, and which one to use."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

BACKENDS_BY_SPEED = ("triton", "mmcv", "cpu", "reference")  # The fastest is first.


def load_backend(module_name: str) -> Any:
    """Import a module of this package on first use, because Numba and Triton are slow to import."""
    return import_module(f"{__name__}.{module_name}")


@cache
def find_unsupported_reason(backend: str, device_type: str) -> str | None:
    """Return why `backend` cannot run on `device_type`, or None if it can."""
    if backend not in BACKENDS_BY_SPEED:
        raise ValueError(
            f"Unknown backend={backend!r}. Choose 'auto' or one of {BACKENDS_BY_SPEED}."
        )
    if backend == "reference":
        return None
    required_device_type = "cpu" if backend == "cpu" else "cuda"
    if device_type != required_device_type:
        return f"it needs {required_device_type} tensors"
    probes = {"triton": _probe_triton, "mmcv": _probe_mmcv, "cpu": _probe_numba}
    try:
        return probes[backend]()
    except Exception as error:  # A missing package, C compiler or driver each raise another type.
        return f"{type(error).__name__}: {error}"


def _probe_triton() -> str | None:
    triton = import_module("triton")
    if torch.cuda.get_device_capability() < (7, 5):
        return "it needs a GPU of compute capability 7.5"
    triton.runtime.driver.active.get_current_target()  # This builds Triton's launcher.
    return None


def _probe_mmcv() -> str | None:
    extension = import_module("mmcv._ext")
    if getattr(extension, "IS_SHIM", False):
        return "mmcv's compiled ops are not installed"
    if not extension.get_compiling_cuda_version()[0].isdigit():
        return "mmcv was compiled without CUDA"
    return None


def _probe_numba() -> None:
    import_module("numba")


@torch.compiler.assume_constant_result
def choose_backend(backend: str, device_type: str, is_fp64: bool = False) -> str:
    """Resolve 'auto' to the fastest backend that can run, or check a requested one."""

    def find_reason(name: str) -> str | None:
        if is_fp64 and name == "triton":
            return "it does not support float64"
        return find_unsupported_reason(name, device_type)

    if backend == "auto":
        return next(name for name in BACKENDS_BY_SPEED if find_reason(name) is None)
    if reason := find_reason(backend):
        raise RuntimeError(
            f"The attention backend={backend!r} cannot run on {device_type}: {reason}. "
            "Use backend='auto', or see `detr-plugins doctor`."
        )
    return backend
