"""GPU providers, simulated by a CPU session with injected faults."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

from detr_plugins import Predictor
from detr_plugins.errors import InputError
from detr_plugins.runtimes.gpu_runtime import (
    CUDA_PROVIDER_NAME,
    MAX_CHECKED_CALLS,
    TENSORRT_PROVIDER_NAME,
    find_mismatch,
)
from tools.shapes import write_shapes_dataset

from ..support.dependencies import require_library
from ..support.runs import ROOT

onnx = require_library("onnx")
onnxruntime = require_library("onnxruntime")
DYNAMIC_PATH = ROOT / "tests/released/0.3.0/model.onnx"
GPU_OPTIONS = {"ONNX Runtime (CUDA)": {"device": "cuda"}, "TensorRT": {"runtime": "tensorrt"}}


@dataclass
class SimulatedGpu:
    fault: object = None  # Modifies the outputs of a GPU session in place.
    missing_providers: tuple = ()  # Listed as available, but their libraries do not load.
    cpu_op_types: tuple = ("Shape", "Concat")
    providers: list = field(default_factory=list)  # Of the latest GPU session.
    cpu_run_count: int = 0


def make_subgraph(provider_name, op_types):
    nodes = [SimpleNamespace(op_type=op_type) for op_type in op_types]
    return SimpleNamespace(ep_name=provider_name, get_nodes=lambda: nodes)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    state = SimulatedGpu()

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, enable_fallback):
            assert not enable_fallback
            # The fault tests do not need the graph optimizations, which are most of their time.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            super().__init__(model, options, ["CPUExecutionProvider"])
            self.provider_names = [name for name, _ in providers]
            if CUDA_PROVIDER_NAME in self.provider_names:
                state.providers = providers

        def get_provider_graph_assignment_info(self):
            names = [name for name in self.provider_names if name not in state.missing_providers]
            if not names:
                return super().get_provider_graph_assignment_info()
            cpu_subgraph = make_subgraph("CPUExecutionProvider", state.cpu_op_types)
            return [make_subgraph(names[0], ["Conv"]), cpu_subgraph]

        def run(self, names, inputs):
            outputs = super().run(names, inputs)
            if CUDA_PROVIDER_NAME not in self.provider_names:
                state.cpu_run_count += 1
            elif state.fault:
                state.fault(dict(zip(names, outputs, strict=True)))
            return outputs

    available_providers = [TENSORRT_PROVIDER_NAME, CUDA_PROVIDER_NAME, "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available_providers)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return state


def write_fixed_size_copy(path, **metadata):
    model = onnx.load(DYNAMIC_PATH)
    for graph_input, shape in zip(model.graph.input, ([1, 3, 64, 64], [1, 2]), strict=True):
        for dimension, length in zip(graph_input.type.tensor_type.shape.dim, shape, strict=True):
            dimension.dim_value = length
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def fixed_path(tmp_path_factory):
    return write_fixed_size_copy(tmp_path_factory.mktemp("fixed") / "model.onnx")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    data = write_shapes_dataset(tmp_path_factory.mktemp("image"), 1, 1, [(64, 64)])
    return PIL.Image.open(data / "val/00001.png").convert("RGB")


def add_rounding_error(outputs):
    outputs["boxes"] += 0.2
    outputs["scores"] *= 1.005


@pytest.mark.parametrize("name", GPU_OPTIONS)
def test_correct_engine_is_checked_once_and_then_used(name, gpu, fixed_path, image):
    expected = Predictor(fixed_path, runtime="onnxruntime")(image)
    gpu.fault = add_rounding_error
    predictor = Predictor(fixed_path, **GPU_OPTIONS[name])
    assert predictor.engine.runtime.name == name
    assert len(expected)
    np.testing.assert_allclose(predictor(image).boxes, expected.boxes + 0.2, atol=1e-4)
    checked_run_count = gpu.cpu_run_count
    predictor(image)
    assert gpu.cpu_run_count == checked_run_count > 1


FAULTS = {
    "NaN boxes": lambda outputs: outputs["boxes"][0, -1].fill(np.nan),
    "shifted boxes": lambda outputs: np.add(outputs["boxes"], 12, out=outputs["boxes"]),
    "one wrong box": lambda outputs: outputs["boxes"][0, 0].fill(0),
    "wrong labels": lambda outputs: np.add(outputs["labels"], 1, out=outputs["labels"]),
    "low scores": lambda outputs: np.multiply(outputs["scores"], 0.6, out=outputs["scores"]),
}


@pytest.mark.parametrize(
    ("name", "fault_name"),
    [*(("TensorRT", fault_name) for fault_name in FAULTS), ("ONNX Runtime (CUDA)", "low scores")],
)
def test_wrong_engine_is_rejected_by_name(name, fault_name, gpu, fixed_path, image, tmp_path):
    gpu.fault = FAULTS[fault_name]
    predictor = Predictor(fixed_path, **GPU_OPTIONS[name])
    for _ in range(2):
        with pytest.raises(InputError, match="compared with the CPU's result") as error:
            predictor(image)
        assert str(error.value).startswith(f"{name} is rejected")
        gpu.fault = None  # The rejection is permanent.
    assert not list(tmp_path.glob("cache/detr_plugins/tensorrt/*"))


def test_check_repeats_while_images_have_no_detection(gpu, fixed_path, image):
    blank_image = PIL.Image.new("RGB", image.size, image.getpixel((0, 0)))
    predictor = Predictor(fixed_path, device="cuda")
    for _ in range(MAX_CHECKED_CALLS - 1):
        assert not len(predictor(blank_image))
    gpu.fault = FAULTS["shifted boxes"]
    with pytest.raises(InputError, match="is rejected"):
        predictor(image)


def test_detections_that_noise_changes_on_the_cpu_may_differ():
    boxes = np.array([[0.0, 0, 20, 20], [50, 50, 90, 90]])
    expected = {"boxes": boxes, "scores": np.array([0.9, 0.8]), "labels": np.array([0, 1])}
    shifts = np.array([[0], [30]])
    actual = expected | {"boxes": boxes + shifts}
    assert find_mismatch(expected, actual, [expected]) == "1 of 2 detections differ"
    assert find_mismatch(expected, actual, [expected | {"boxes": boxes - shifts}]) is None


def test_engine_cache_is_keyed_by_file_content(gpu, fixed_path, tmp_path):
    def get_cache_directory(path):
        Predictor(path, device="cuda:1", runtime="tensorrt")
        (name, options), (fallback_name, fallback_options) = gpu.providers
        assert [name, fallback_name] == [TENSORRT_PROVIDER_NAME, CUDA_PROVIDER_NAME]
        assert options["device_id"] == fallback_options["device_id"] == 1
        assert options["trt_engine_cache_enable"]
        return Path(options["trt_engine_cache_path"])

    directory = get_cache_directory(fixed_path)
    assert directory.is_dir()
    assert get_cache_directory(write_fixed_size_copy(tmp_path / "model.onnx")) == directory
    other_path = write_fixed_size_copy(tmp_path / "model.onnx", precision="fp16")
    assert get_cache_directory(other_path) != directory


@pytest.mark.parametrize(
    ("options", "missing_providers"),
    [
        ({"device": "cuda"}, (CUDA_PROVIDER_NAME,)),
        ({"runtime": "tensorrt"}, (TENSORRT_PROVIDER_NAME,)),
    ],
)
def test_provider_that_does_not_start_is_an_error(options, missing_providers, gpu, fixed_path):
    gpu.missing_providers = missing_providers
    with pytest.raises(InputError, match=f"{missing_providers[0]} did not start"):
        Predictor(fixed_path, **options)


def test_compute_nodes_on_the_cpu_are_reported(gpu, fixed_path):
    gpu.cpu_op_types = ("Shape", "GridSample", "GridSample")
    with pytest.warns(UserWarning, match=r"on the CPU, which is slow: \{'GridSample': 2\}"):
        Predictor(fixed_path, device="cuda")


def test_cpu_build_of_onnx_runtime_is_an_error(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match=r"needs CUDAExecutionProvider.*onnxruntime-gpu"):
        Predictor(DYNAMIC_PATH, device="cuda")


def test_unsupported_file_is_rejected(gpu, tmp_path):
    with pytest.raises(InputError, match="has dynamic shapes"):
        Predictor(DYNAMIC_PATH, runtime="tensorrt")
    with pytest.raises(InputError, match="precision='fp16' is not supported"):
        Predictor(DYNAMIC_PATH, device="cuda", precision="fp16")
    with pytest.raises(InputError, match="is an INT8 export, which is for CPUs"):
        Predictor(write_fixed_size_copy(tmp_path / "m.onnx", precision="int8"), device="cuda")
