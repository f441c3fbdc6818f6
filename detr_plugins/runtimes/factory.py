"""Selects the engine for a model's type. torch is imported only for a PyTorch model."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..checkpoints.metadata import ModelMetadata
from ..configuration.allowlist import check_allowlist
from ..errors import InputError
from ..files import is_onnx
from .engine import Engine, Runtime
from .exported_engine import ExportedEngine
from .gpu_runtime import GpuRuntime
from .onnx_runtime import OnnxRuntime
from .openvino_runtime import OpenVinoRuntime
from .threads import resolve_thread_count

if TYPE_CHECKING:
    from torch import nn

    from ..checkpoints.reading import WeightsSource
    from ..configuration.configs import ConfigSource

# The runtimes for a CPU, by library name, the fastest first.
RUNTIMES: dict[str, Callable[..., Runtime]] = {
    "openvino": OpenVinoRuntime,
    "onnxruntime": OnnxRuntime,
}


def list_installed_runtimes() -> list[str]:
    return list(filter(find_spec, RUNTIMES))


def open_runtime(
    path: str | os.PathLike,
    precision: str | None,
    runtime: str | None,
    threads: int | None = None,
    device: str | None = None,
) -> Runtime:
    """Load an ONNX file in `runtime`, or by default in the fastest that is installed for `device`."""
    if runtime not in (None, *RUNTIMES, "tensorrt"):
        raise InputError(f"runtime must be {', '.join(RUNTIMES)} or tensorrt, not {runtime!r}.")
    precision = None if precision == "auto" else precision
    thread_count = resolve_thread_count(threads)
    default_device = "cuda" if runtime == "tensorrt" else "cpu"
    device = default_device if device is None else str(device)
    if runtime in ("openvino", "tensorrt") and device.partition(":")[0] != default_device:
        raise InputError(f"runtime={runtime!r} runs on {default_device}, not on device={device!r}.")
    if device != "cpu":
        return GpuRuntime(path, precision, thread_count, device, runtime == "tensorrt")
    runtime = runtime or next(iter(list_installed_runtimes()), "openvino")
    return RUNTIMES[runtime](path, precision, thread_count)


def open_model(
    weights: "WeightsSource | nn.Module",
    config: "ConfigSource | None" = None,
    device: str | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    threads: int | None = None,
) -> Engine:
    """Return the engine for a checkpoint, a detector or an ONNX file."""
    if not (isinstance(weights, (str, os.PathLike)) and is_onnx(weights)):
        from .torch_engine import open_torch_engine

        if runtime is not None:
            raise InputError(f"runtime={runtime!r} applies only to an ONNX file from `export`.")
        if threads is not None:
            raise InputError(
                f"threads={threads} applies only to an ONNX file from `export`. For a checkpoint, "
                "set OMP_NUM_THREADS."
            )
        return open_torch_engine(weights, config, device, precision)
    if config is not None:
        raise InputError(f"{weights} is an ONNX file, which has its config built in. Omit config.")
    engine = ExportedEngine(open_runtime(weights, precision, runtime, threads, device), weights)
    metadata = engine.metadata
    check_allowlist([metadata.preparation, metadata.pad_to_multiple], os.fspath(weights))
    return engine


def read_model_metadata(weights: "WeightsSource", config: "ConfigSource | None") -> ModelMetadata:
    """Return the metadata that the file stores, without building a detector."""
    from ..checkpoints.reading import read_checkpoint
    from ..configuration.configs import load_config

    if is_onnx(weights):
        return open_model(weights).metadata
    return read_checkpoint(weights, None if config is None else load_config(config)).model_metadata
