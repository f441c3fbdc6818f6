from dataclasses import replace

import pytest
import torch

from detr_plugins import export_onnx, load_detector
from detr_plugins.errors import InputError
from detr_plugins.runtimes.export import ExportWrapper
from detr_plugins.runtimes.export_check import check_export
from detr_plugins.runtimes.export_ties import open_with_topk_recorder

from ..support.dependencies import require_library
from ..support.exports import RELEASED_DIRECTORY, RELEASED_ONNX_PATH

onnx = require_library("onnx")
require_library("onnxruntime")
pytestmark = pytest.mark.slow


def load_released_detector():
    return load_detector(weights=RELEASED_DIRECTORY / "best.pth", device="cpu")


def load_tied_detector():
    """Return a model whose proposals all have the same score, as do its detections."""
    detector = load_released_detector()
    for parameter in detector.bbox_head.classifiers.parameters():
        parameter.data.zero_()
    return detector


@torch.no_grad()
def run_check(detector, engine, precision="fp32"):
    return check_export(ExportWrapper(detector).eval(), engine, precision)


@pytest.fixture
def released_engine():
    return open_with_topk_recorder(RELEASED_ONNX_PATH, "openvino")


@pytest.fixture(scope="module")
def tied_export_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tied") / "m.onnx"
    export_onnx(load_tied_detector(), path, (64, 64))
    return path


@pytest.mark.parametrize("output_name", ["boxes", "scores", "labels"])
def test_check_rejects_one_wrong_detection_in_ten(output_name, released_engine, monkeypatch):
    detector = load_released_detector()
    run_graph = released_engine.runtime.run

    def run_with_fault(images, sizes):
        outputs = run_graph(images, sizes)
        outputs[output_name][-1, 3] += 1
        return outputs

    assert run_check(detector, released_engine)["scores"] < 1e-5
    monkeypatch.setattr(released_engine.runtime, "run", run_with_fault)
    with pytest.raises(RuntimeError, match="1 of its 10 detections"):
        run_check(detector, released_engine)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_check_accepts_any_order_of_tied_scores(runtime, tied_export_path):
    require_library(runtime)
    detector = load_tied_detector()
    proposal_classifier = detector.bbox_head.classifiers[-1]
    torch.nn.init.normal_(proposal_classifier.weight, std=1e-7)  # Another order than the file's.
    engine = open_with_topk_recorder(tied_export_path, runtime)
    assert run_check(detector, engine)["boxes"] < 0.01
    assert len(onnx.load(tied_export_path).graph.output) == 3


@pytest.mark.parametrize(
    "parameter_name", ["classifiers.2.weight", "classifiers.1.weight", "regressors.0.layers.2.bias"]
)
def test_check_rejects_wrong_ranking_or_box_despite_ties(parameter_name, tied_export_path):
    detector = load_tied_detector()
    torch.nn.init.normal_(detector.bbox_head.get_parameter(parameter_name), std=0.5)
    engine = open_with_topk_recorder(tied_export_path, "onnxruntime")
    with pytest.raises(RuntimeError, match="differ from PyTorch"):
        run_check(detector, engine)


def test_check_rejects_different_preprocessing(released_engine):
    steps = [{"type": "Resize", "scale": (64, 64)}]
    released_engine.metadata = replace(released_engine.metadata, preparation=steps)
    with pytest.raises(RuntimeError, match="differ from PyTorch"):
        run_check(load_released_detector(), released_engine)


def test_check_rejects_fp16_overflow(released_engine):
    detector = load_released_detector()
    branch = detector.transformer.encoder[0].feed_forward.branch
    for parameter in branch.expand.parameters():  # The model's outputs stay the same.
        parameter.data *= 2**20
    branch.reduce.weight.data /= 2**20
    assert run_check(detector, released_engine, "fp32")["scores"] < 1e-5
    with pytest.raises(InputError, match=r"feed_forward\.branch\.expand reaches .* overflows fp16"):
        run_check(detector, released_engine, "fp16")
