"""The `Runtime` for ONNX Runtime."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError, summarize_error
from ..optional import import_optional

type Provider = tuple[str, dict[str, Any]]  # An execution provider's name and options.

CPU_PROVIDER: Provider = ("CPUExecutionProvider", {})


def create_session(
    model: str | os.PathLike | bytes,
    thread_count: int,
    providers: Sequence[Provider] = (CPU_PROVIDER,),
) -> Any:
    """Return an `InferenceSession` that raises a provider's errors, and never retries on the CPU."""
    onnxruntime = import_optional("onnxruntime", "That runtime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3  # Its warnings list the constants that it could not fold.
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


class OnnxRuntime:
    name = "ONNX Runtime"
    precision = "fp32"

    def __init__(
        self,
        path: str | os.PathLike,
        precision: str | None,
        thread_count: int,
        providers: Sequence[Provider] = (CPU_PROVIDER,),
    ) -> None:
        if precision not in (None, self.precision):
            raise InputError(f"precision must be fp32 for {self.name} on a CPU, not {precision!r}.")
        try:
            self.session = create_session(path, thread_count, providers)
        except InputError:
            raise
        except Exception as error:  # Its exceptions have no common base class.
            cause = summarize_error(error)
            raise InputError(f"{self.name} cannot open {path} ({cause}).") from error
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        input_size = tuple(self.session.get_inputs()[0].shape[2:])
        is_static = all(isinstance(dimension, int) for dimension in input_size)
        self.fixed_size = input_size if is_static else None

    def run(self, images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        names = [output.name for output in self.session.get_outputs()]
        outputs = self.session.run(names, {"images": images, "sizes": sizes})
        return dict(zip(names, outputs, strict=True))
