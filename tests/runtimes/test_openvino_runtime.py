import numpy as np
import pytest

from detr_plugins import Predictor
from detr_plugins.runtimes import openvino_runtime
from detr_plugins.runtimes.factory import open_runtime
from detr_plugins.runtimes.openvino_precision import cast_features_to_bf16
from detr_plugins.runtimes.openvino_runtime import has_bf16

from ..support.dependencies import require_library
from ..support.exports import RELEASED_ONNX_PATH

openvino = require_library("openvino")


@pytest.mark.slow
def test_every_input_shape_matches_onnx_runtime():
    require_library("onnxruntime")
    runtime = open_runtime(RELEASED_ONNX_PATH, "fp32", "openvino")
    reference = open_runtime(RELEASED_ONNX_PATH, "fp32", "onnxruntime")
    sizes = [runtime.fixed_size] if runtime.fixed_size else [(64, 64), (64, 96), (96, 64), (64, 64)]
    for seed, size in enumerate(sizes):
        images = 255 * np.random.default_rng(seed).random((1, 3, *size), np.float32)
        actual = runtime.run(images, np.array([size]))
        expected = reference.run(images, np.array([size]))
        np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-5)


def test_bf16_casts_features_and_keeps_coordinates_in_fp32(monkeypatch):
    core = openvino.Core()
    if not has_bf16(core):
        pytest.skip("needs a CPU with bf16")
    monkeypatch.setattr(openvino_runtime, "has_bf16", has_bf16)
    assert Predictor(RELEASED_ONNX_PATH).engine.runtime.precision == "bf16"

    # As in a decoder, a matmul of the features refines an anchor, and the next layer samples there.
    ops = openvino.opset13
    random = np.random.default_rng(0)
    stripes = np.tile(np.arange(256, dtype=np.float32) % 2, (1, 1, 2, 1))
    features = ops.parameter([64, 8])
    anchors = ops.parameter([64, 2])
    hidden = ops.relu(ops.matmul(features, random.random((8, 8), np.float32), False, False))
    points = ops.matmul(hidden, np.full((8, 2), 1e-5, np.float32), False, False) + anchors
    attributes = {"align_corners": False, "mode": "bilinear", "padding_mode": "border"}
    grid = ops.reshape(points, [1, 1, 64, 2], False)
    samples = ops.grid_sample(ops.constant(stripes), grid, attributes)
    output = ops.matmul(samples, np.eye(64, dtype=np.float32), False, False)
    model = openvino.Model([output], [features, anchors])
    inputs = [random.random(shape, np.float32) for shape in ((64, 8), (64, 2))]
    expected = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]
    cast_features_to_bf16(openvino, model)
    actual = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "dynamic"})(inputs)[0]
    assert hidden.get_element_type() == openvino.Type.bf16
    assert 0 < abs(actual - expected).max() < 0.01  # bf16 points would be off by a quarter pixel.
