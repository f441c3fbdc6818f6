import sys

import pytest

from detr_plugins import Predictor, explain
from detr_plugins.errors import InputError
from detr_plugins.runtimes import factory

from ..support.dependencies import require_library
from ..support.exports import RELEASED_ONNX_PATH
from ..support.runs import ROOT, run_process

require_library("openvino")


def test_default_runtime_is_the_fastest_installed(monkeypatch):
    require_library("onnxruntime")
    assert Predictor(RELEASED_ONNX_PATH).engine.runtime.name == "OpenVINO"
    monkeypatch.setattr(factory, "find_spec", lambda name: name == "onnxruntime")
    assert Predictor(RELEASED_ONNX_PATH).engine.runtime.name == "ONNX Runtime"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "tvm"}, "runtime must be openvino, onnxruntime or tensorrt, not 'tvm'"),
        ({"runtime": "onnxruntime", "precision": "bf16"}, "fp32 for ONNX Runtime .*, not 'bf16'"),
        ({"precision": "bf16"}, "must be fp32 for OpenVINO on this CPU, not 'bf16'"),
        ({"device": "mps"}, "device must be cpu, cuda or cuda:N for an ONNX file, not 'mps'"),
        ({"device": "cuda", "runtime": "openvino"}, "runs on cpu, not on device='cuda'"),
        ({"device": "cpu", "runtime": "tensorrt"}, "runs on cuda, not on device='cpu'"),
    ],
)
def test_unsupported_option_for_onnx_file_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Predictor(RELEASED_ONNX_PATH, **options)


def test_runtime_option_for_checkpoint_is_rejected():
    with pytest.raises(InputError, match="runtime='openvino' applies only to an ONNX file"):
        Predictor(ROOT / "tests/released/0.1.0/best.pth", runtime="openvino")


@pytest.mark.parametrize("runtime", factory.RUNTIMES)
def test_class_names_load_verbatim_and_truncated_file_is_rejected(runtime, tmp_path):
    require_library(runtime)
    model = require_library("onnx").load(RELEASED_ONNX_PATH)
    entry = next(entry for entry in model.metadata_props if entry.key == "classes")
    entry.value = '["猫  <a>", " 1", "true"]'
    path = tmp_path / "modèle.bin"
    path.write_bytes(model.SerializeToString())
    assert Predictor(path, runtime=runtime).classes == ["猫  <a>", " 1", "true"]
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cannot open .*modèle\.bin"):
        Predictor(path, runtime=runtime)


def test_explain_rejects_onnx_file(trained_model, tmp_path, run_command):
    image_path = trained_model[1] / "val/00001.png"
    arguments = "explain", image_path, "--weights", RELEASED_ONNX_PATH, "--out", tmp_path
    assert "needs the model's checkpoint" in run_command(*arguments, status=2)
    with pytest.raises(InputError, match="needs the model's checkpoint"):
        explain(RELEASED_ONNX_PATH, image_path)


def test_onnx_file_without_metadata_is_rejected(tmp_path):
    onnx = require_library("onnx")
    model = onnx.load(RELEASED_ONNX_PATH)
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "foreign.onnx")
    with pytest.raises(InputError, match=r"foreign\.onnx was not written by"):
        Predictor(tmp_path / "foreign.onnx")


@pytest.mark.slow
def test_onnx_inference_imports_no_framework_or_telemetry(trained_model, tmp_path):
    image_path = str(trained_model[1] / "val/00001.png")
    onnx_path = str(RELEASED_ONNX_PATH)
    script = f"""
import sys
from detr_plugins import Predictor
from detr_plugins.cli import main
assert len(Predictor({onnx_path!r}, threshold=0)({image_path!r}))
assert not main(["predict", {image_path!r}, "--weights", {onnx_path!r}, "--out", {str(tmp_path)!r}])
print("imported:", [name for name in sys.modules if name.startswith(
    ("detr_plugins.data", "torch", "mm", "numba", "matplotlib", "openvino_telemetry")) and name != "mmap"])

from mmdet.registry import MODELS
print("registered:", "DetrTransformer" in MODELS.module_dict)
"""
    output = run_process(sys.executable, "-c", script).stdout
    assert "imported: []" in output
    assert "registered: True" in output
