"""Makes PyTorch break top-k ties as the exported graph did, so that their outputs are comparable.

Scores that differ only by rounding can be ranked in either order. One such swap among the proposals
changes several detections, although both results are correct.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..optional import import_optional
from ..outputs import OutputType, atomic_write
from .engine import Runtime
from .factory import open_model


class TopKRecorder:
    """A `Runtime` whose outputs after the first `output_count` are kept in `topk_indices`."""

    def __init__(self, runtime: Runtime, output_count: int) -> None:
        self._runtime = runtime
        self._output_count = output_count
        self.name = runtime.name
        self.precision = runtime.precision
        self.metadata = runtime.metadata
        self.fixed_size = runtime.fixed_size
        self.topk_indices: list[np.ndarray] = []  # Of the latest run, in graph order.

    def run(self, images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        outputs = list(self._runtime.run(images, sizes).items())
        self.topk_indices = [indices for _, indices in outputs[self._output_count :]]
        return dict(outputs[: self._output_count])


def open_with_topk_recorder(path: str | os.PathLike, runtime: str) -> Any:
    """Open an ONNX file as an fp32 engine whose `runtime` records the indices of each TopK node."""
    onnx = import_optional("onnx", "Export")
    model = onnx.load(os.fspath(path), format="protobuf")
    output_count = len(model.graph.output)
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(node.output[1], onnx.TensorProto.INT64, None)
        for node in model.graph.node
        if node.op_type == "TopK"
    )
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "model.onnx")
        with atomic_write(copy_path, OutputType.ONNX) as temporary_path:
            temporary_path.write_bytes(model.SerializeToString())
        engine: Any = open_model(copy_path, precision="fp32", runtime=runtime)
    engine.runtime = TopKRecorder(engine.runtime, output_count)
    return engine


class TopKReplay(TorchFunctionMode):
    """Within this context, `Tensor.topk` returns the recorded indices wherever they are correct too.

    They are correct if, at every rank, they select a score within `tolerance` of PyTorch's choice.
    So a graph that ranks wrongly is still compared with PyTorch's own ranking.
    """

    def __init__(self, topk_indices: Sequence[np.ndarray], tolerance: float) -> None:
        super().__init__()
        self._pending = [torch.tensor(indices) for indices in topk_indices]
        self._tolerance = tolerance

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not Tensor.topk or not self._pending:
            return result
        scores = args[0]
        recorded_indices = self._pending.pop(0)
        if (
            recorded_indices.shape != result.indices.shape
            or recorded_indices.max() >= scores.shape[-1]
        ):
            return result
        errors = (scores.gather(-1, recorded_indices) - result.values).abs()
        is_tie = (errors <= self._tolerance).all(-1, keepdim=True)
        indices = torch.where(is_tie, recorded_indices, result.indices)
        return type(result)((scores.gather(-1, indices), indices))
