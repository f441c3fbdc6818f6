import os

import numpy as np
import pytest

from detr_plugins.errors import InputError
from detr_plugins.runtimes.factory import open_model
from detr_plugins.runtimes.threads import RUNTIME_DEFAULT, resolve_thread_count

from ..support.dependencies import require_library
from ..support.exports import RELEASED_ONNX_PATH
from ..support.runs import ROOT


@pytest.mark.parametrize(
    ("threads", "omp_value", "affinity_size", "expected"),
    [
        (None, "", 16, RUNTIME_DEFAULT),
        (None, "", 3, 3),
        (None, "4", 16, 4),
        (None, "4", 2, 2),
        (None, " 6,2", 16, 6),
        (None, "0", 3, 3),
        (None, "many", 16, RUNTIME_DEFAULT),
        (5, "4", 2, 5),
    ],
)
def test_default_follows_omp_num_threads_and_affinity(
    threads, omp_value, affinity_size, expected, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", omp_value)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity_size), raising=False)
    assert resolve_thread_count(threads) == expected


def test_thread_count_reaches_onnx_runtime():
    require_library("onnxruntime")
    runtime = open_model(RELEASED_ONNX_PATH, runtime="onnxruntime", threads=3).runtime
    assert runtime.session.get_session_options().intra_op_num_threads == 3


def test_thread_count_reaches_openvino(monkeypatch):
    require_library("openvino")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    runtime = open_model(RELEASED_ONNX_PATH, runtime="openvino").runtime
    size = runtime.fixed_size or (64, 64)
    runtime.run(np.zeros((1, 3, *size), np.float32), np.array([size]))
    (request,) = runtime._requests.values()
    assert request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == 1


def test_invalid_threads_are_rejected():
    with pytest.raises(InputError, match="threads must be a whole number above 0, not 0"):
        open_model(RELEASED_ONNX_PATH, threads=0)
    with pytest.raises(InputError, match="threads=2 applies only to an ONNX file"):
        open_model(ROOT / "tests/released/0.1.0/best.pth", threads=2)
