"""The `Runtime` for OpenVINO on a CPU."""

import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from ..optional import import_optional
from .file_precision import has_precision
from .openvino_int8 import replace_int8_matmuls
from .openvino_precision import cast_features_to_bf16


def import_openvino() -> Any:
    """Import OpenVINO with `openvino_telemetry` blocked, because the import sends analytics."""
    telemetry = sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return import_optional("openvino", "That runtime")
    finally:
        if telemetry is None:
            del sys.modules["openvino_telemetry"]


def has_bf16(core: Any) -> bool:
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoRuntime:
    """Compiles a static graph for the first input shape, and a dynamic graph for all others.

    A static graph is up to a third faster.
    """

    name = "OpenVINO"

    def __init__(self, path: str | os.PathLike, precision: str | None, thread_count: int) -> None:
        openvino = import_openvino()
        self._core = openvino.Core()
        # With pinning, processes that each have few threads would all use the same cores.
        self._core.set_property(
            "CPU", {"INFERENCE_NUM_THREADS": thread_count, "ENABLE_CPU_PINNING": False}
        )
        try:
            self._model = self._core.read_model(os.fspath(path))
        except RuntimeError as error:
            raise InputError(
                f"{self.name} cannot open {path}. It is not a valid ONNX file."
            ) from error
        has_metadata = self._model.has_rt_info("framework")
        entries = self._model.get_rt_info("framework").astype(dict) if has_metadata else {}
        self.metadata: Mapping[str, str] = {key: entry.value for key, entry in entries.items()}
        size = list(self._model.inputs[0].partial_shape)[2:]
        is_static = len(size) == 2 and all(dimension.is_static for dimension in size)
        self.fixed_size = (size[0].get_length(), size[1].get_length()) if is_static else None
        self.precision = self._select_precision(precision)
        if self.precision == "bf16":
            cast_features_to_bf16(openvino, self._model)
        if has_precision(self.metadata, "int8"):
            replace_int8_matmuls(openvino, self._model)
        self._requests: dict[tuple[int, ...] | None, Any] = {}  # None is the dynamic shape.
        self._lock = threading.Lock()

    def _select_precision(self, precision: str | None) -> str:
        """Return the precision of the float layers. An INT8 file's AP was verified with fp32."""
        is_int8 = has_precision(self.metadata, "int8")
        supported = ["fp32", "bf16"] if has_bf16(self._core) and not is_int8 else ["fp32"]
        if precision not in (None, *supported):
            condition = "with an INT8 file" if is_int8 else "on this CPU"
            raise InputError(
                f"precision must be {' or '.join(supported)} for {self.name} {condition}, "
                f"not {precision!r}."
            )
        return precision or supported[-1]

    def _compile_request(self, shape: tuple[int, ...] | None) -> Any:
        model = self._model.clone()
        if shape is not None:
            model.reshape({"images": list(shape), "sizes": [shape[0], 2]})
        hint = "dynamic" if self.precision == "bf16" else "f32"  # 'dynamic' keeps the dtypes.
        compiled_model = self._core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": hint})
        return compiled_model.create_infer_request()

    def run(self, images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        inputs = {"images": images, "sizes": sizes}
        with self._lock:
            is_first_shape = images.shape in self._requests or not self._requests
            shape = images.shape if is_first_shape else None
            if shape not in self._requests:
                self._requests[shape] = self._compile_request(shape)
            outputs = self._requests[shape].infer(inputs, share_inputs=True)
        return {port.any_name: array for port, array in outputs.items()}
