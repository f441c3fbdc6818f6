"""The `Runtime` for ONNX Runtime's CUDA and TensorRT providers, checked against the CPU."""

import os
import re
import shutil
import threading
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import get_cache_directory, hash_files
from ..optional import import_optional
from ..structures.detections import DEFAULT_SCORE_THRESHOLD
from .comparison import TOLERANCES, ImageOutputs, find_matches, make_input_noise, split_by_image
from .engine import Runtime
from .file_precision import has_precision
from .onnx_runtime import OnnxRuntime, Provider

CUDA_PROVIDER_NAME = "CUDAExecutionProvider"
TENSORRT_PROVIDER_NAME = "TensorrtExecutionProvider"
MAX_CHECKED_CALLS = 8  # The check repeats until an image has a confident detection.

_CHECK_PRECISION = "fp16"  # Also for an fp32 file: TensorRT uses TF32, which has fp16's mantissa.
_MAX_MISMATCH_FRACTION = 0.1
_COMPUTE_OP_TYPES = {"Conv", "ConvTranspose", "MatMul", "Gemm", "GridSample"}


def parse_cuda_index(device: str) -> int:
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if match is None:
        raise InputError(f"device must be cpu, cuda or cuda:N for an ONNX file, not {device!r}.")
    return int(match[1] or 0)


def get_engine_cache_directory(path: Path, onnxruntime_version: str, device_index: int) -> Path:
    """Return a directory for this file's content, as ONNX Runtime's cache key omits the weights."""
    name = f"{hash_files(path)[:32]}-{onnxruntime_version}-cuda{device_index}"
    return get_cache_directory("tensorrt") / name


def find_mismatch(
    expected: ImageOutputs, actual: ImageOutputs, noisy_outputs: list[ImageOutputs]
) -> str | None:
    """Describe how `actual` differs from the CPU's `expected`, or return None if they agree.

    Rounding can reorder tied proposals, which changes some detections. So only those that the CPU
    also gives for slightly noisy inputs, in `noisy_outputs`, must match.
    """
    tolerance = TOLERANCES[_CHECK_PRECISION]
    for name, values in actual.items():
        if not np.isfinite(values).all():
            return f"its {name} are not finite"

    def measure_score_error(outputs: ImageOutputs) -> float:
        return float(abs(outputs["scores"] - expected["scores"]).max())

    score_error = measure_score_error(actual)
    if score_error > tolerance.score + max(map(measure_score_error, noisy_outputs)):
        return f"its sorted scores differ by up to {score_error:.2f}"
    is_stable = np.all([find_matches(expected, noisy, tolerance) for noisy in noisy_outputs], 0)
    is_mismatch = is_stable & ~find_matches(expected, actual, tolerance)
    weights = expected["scores"] ** 2  # One confident detection outweighs many improbable ones.
    if weights[is_mismatch].sum() > _MAX_MISMATCH_FRACTION * weights[is_stable].sum():
        return f"{is_mismatch.sum()} of {is_stable.sum()} detections differ"
    return None


class GpuRuntime:
    """Runs a file on the GPU `device`, and returns no result that fails the comparison with the CPU.

    The file's own dtypes are kept: without `trt_fp16_enable`, TensorRT builds a strongly typed
    network, so coordinates and norms stay in fp32.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        precision: str | None,
        thread_count: int,
        device: str,
        use_tensorrt: bool,
    ) -> None:
        self.name = "TensorRT" if use_tensorrt else "ONNX Runtime (CUDA)"
        self._path = path
        device_index = parse_cuda_index(device)
        provider_name = TENSORRT_PROVIDER_NAME if use_tensorrt else CUDA_PROVIDER_NAME
        onnxruntime = import_optional("onnxruntime", self.name)
        if provider_name not in onnxruntime.get_available_providers():
            raise InputError(
                f"{self.name} needs {provider_name}, which the installed ONNX Runtime lacks. "
                "Run: pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
        reference = OnnxRuntime(path, None, thread_count)
        self._reference: Runtime | None = reference  # None once the check has passed.
        self.metadata = reference.metadata
        self.fixed_size = reference.fixed_size
        self.precision = "fp16" if has_precision(self.metadata, "fp16") else "fp32"
        self._check_file(precision, use_tensorrt)

        providers: list[Provider] = [
            (CUDA_PROVIDER_NAME, {"device_id": device_index, "use_tf32": 0})
        ]
        self._cache_directory = None
        if use_tensorrt:
            version = onnxruntime.__version__
            self._cache_directory = get_engine_cache_directory(Path(path), version, device_index)
            self._cache_directory.mkdir(parents=True, exist_ok=True)
            options = {
                "device_id": device_index,
                "trt_engine_cache_enable": True,
                "trt_engine_cache_path": os.fspath(self._cache_directory),
            }
            providers.insert(0, (TENSORRT_PROVIDER_NAME, options))
        onnxruntime.preload_dlls()  # The CUDA and cuDNN libraries that pip installed.
        self._runtime = OnnxRuntime(path, None, thread_count, providers)
        self._check_node_assignment(self._runtime.session, provider_name)
        self._checked_call_count = 0
        self._rejection: str | None = None
        self._lock = threading.Lock()

    def _check_file(self, precision: str | None, use_tensorrt: bool) -> None:
        if has_precision(self.metadata, "int8"):
            raise InputError(
                f"{self._path} is an INT8 export, which is for CPUs. For {self.name}, export with "
                "--precision fp16."
            )
        if precision not in (None, self.precision):
            raise InputError(
                f"precision={precision!r} is not supported: {self.name} runs {self._path} in the "
                "precision of its export. Omit precision, or export with another --precision."
            )
        if use_tensorrt and self.fixed_size is None:
            raise InputError(
                f"{self._path} has dynamic shapes, so TensorRT would rebuild its engine for new "
                "image sizes. Export with --size, or omit runtime."
            )

    def _check_node_assignment(self, session: Any, provider_name: str) -> None:
        """Report the fallbacks that ONNX Runtime only logs. Shape arithmetic may use the CPU."""
        subgraphs = session.get_provider_graph_assignment_info()
        if not any(subgraph.ep_name == provider_name for subgraph in subgraphs):
            raise InputError(
                f"{self.name} cannot run {self._path}: {provider_name} did not start, or accepted "
                "no node. ONNX Runtime's log names any library or GPU that is missing."
            )
        cpu_op_counts = Counter(
            node.op_type
            for subgraph in subgraphs
            if subgraph.ep_name == "CPUExecutionProvider"
            for node in subgraph.get_nodes()
            if node.op_type in _COMPUTE_OP_TYPES
        )
        if cpu_op_counts:
            warnings.warn(
                f"{self.name} runs these nodes of {self._path} on the CPU, which is slow: "
                f"{dict(cpu_op_counts)}. Upgrade onnxruntime-gpu, or use the checkpoint.",
                stacklevel=2,
            )

    def run(self, images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        with self._lock:
            if self._rejection is None:
                outputs = self._runtime.run(images, sizes)
                if self._reference is not None:
                    self._compare_with_cpu(self._reference, images, sizes, outputs)
            if self._rejection is not None:
                raise InputError(self._rejection)
            return outputs

    def _compare_with_cpu(
        self,
        reference: Runtime,
        images: np.ndarray,
        sizes: np.ndarray,
        outputs: dict[str, np.ndarray],
    ) -> None:
        noise = make_input_noise(images.shape, _CHECK_PRECISION)
        cpu_outputs = [reference.run(images + sign * noise, sizes) for sign in (0, 1, -1)]
        for actual, expected, *noisy_outputs in zip(
            *map(split_by_image, [outputs, *cpu_outputs]), strict=True
        ):
            if mismatch := find_mismatch(expected, actual, noisy_outputs):
                self._rejection = (
                    f"{self.name} is rejected for {self._path}: compared with the CPU's result, "
                    f"{mismatch}. Use another runtime or device, or an fp32 export."
                )
                if self._cache_directory is not None:
                    shutil.rmtree(self._cache_directory, ignore_errors=True)
                return
        self._checked_call_count += 1
        has_detection = cpu_outputs[0]["scores"].max() >= DEFAULT_SCORE_THRESHOLD
        if has_detection or self._checked_call_count == MAX_CHECKED_CALLS:
            self._reference = None
