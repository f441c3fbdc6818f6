"""The options of `export_onnx`. The end-to-end tests in tests/inference export each family."""

import numpy as np
import PIL.Image
import pytest

from detr_plugins import Predictor, evaluate, export_onnx, load_detector
from detr_plugins.evaluation.scoring import load_ground_truth
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.measurement import measure_entry
from detr_plugins.runtimes import export
from detr_plugins.runtimes.export_check import check_export

from ..support.dependencies import require_library
from ..support.exports import (
    RELEASED_DIRECTORY,
    assert_padded_batch_equals_pytorch,
    assert_portable,
    run_onnx_example,
)

onnx = require_library("onnx")
require_library("onnxruntime")
pytestmark = pytest.mark.slow


def compute_openvino_scores(onnx_path, images, sizes):
    core = require_library("openvino").Core()
    model = core.compile_model(onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model({"images": images, "sizes": np.array(sizes)})["scores"]


def test_dpt_backbone_exports_with_dynamic_shapes(tmp_path):
    weights = RELEASED_DIRECTORY / "families/deformable_detr_dpt_tiny.pth"
    model = load_detector(weights=weights, device="cpu")
    export_onnx(model, tmp_path / "m.onnx")
    assert_portable(tmp_path / "m.onnx")
    assert_padded_batch_equals_pytorch(model, tmp_path / "m.onnx")


def test_export_that_fails_its_check_is_not_written(trained_model, tmp_path, monkeypatch):
    def check_against_other_weights(model, *arguments):
        model.detector.bbox_head.classifiers[1].bias.data += 3
        return check_export(model, *arguments)

    monkeypatch.setattr(export, "check_export", check_against_other_weights)
    with pytest.raises(RuntimeError, match="was not written"):
        export_onnx(load_detector(weights=trained_model[0]), tmp_path / "out/m.onnx", (64, 64))
    assert not list((tmp_path / "out").iterdir())


def test_fixed_size_fp16_export_matches_checkpoint(trained_model, tmp_path, run_command, capsys):
    weights, data = trained_model
    onnx_path = tmp_path / "m.onnx"
    options = "--size", 64, "--precision", "fp16"
    run_command("export", "--weights", weights, "--out", onnx_path, *options)
    graph = onnx.load(onnx_path).graph
    assert [axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim] == [1, 3, 64, 64]
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)

    expected_ap = pytest.approx(evaluate(weights, data)["AP"], abs=0.02)
    assert evaluate(onnx_path, data)["AP"] == expected_ap
    annotations = load_ground_truth(data, "val", strict=False)
    row = measure_entry(Entry("", str(onnx_path)), annotations, "fp32")
    assert row["AP"] == expected_ap
    assert row["attention"] == "OpenVINO"

    result = Predictor(weights)(data / "val/00001.png")
    images = np.ascontiguousarray(result.image.transpose(2, 0, 1)[None], np.float32)
    scores = compute_openvino_scores(onnx_path, images, [[64, 64]])[0, : len(result.scores)]
    assert scores == pytest.approx(result.scores, abs=0.02)

    image_path = tmp_path / "a.png"
    for size in ((64, 64), (90, 60), (50, 75)):
        PIL.Image.fromarray(result.image).resize(size).save(image_path)
        names, _, boxes = run_onnx_example(onnx_path, image_path, capsys)
        expected = result if size == (64, 64) else Predictor(onnx_path)(image_path)
        assert list(names) == expected.names
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.5)
