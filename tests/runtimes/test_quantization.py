"""The quantizer and both runtimes, on a small graph whose result NumPy computes."""

import numpy as np
import pytest

from detr_plugins.errors import InputError
from detr_plugins.runtimes import openvino_runtime
from detr_plugins.runtimes.factory import RUNTIMES, open_runtime
from detr_plugins.runtimes.quantization import Quantizer

from ..support.dependencies import require_library

onnx = require_library("onnx")
require_library("onnxruntime")
require_library("openvino")


def make_weights(seed):
    """Return weights near each channel's maximum, which is the worst case for saturation."""
    generator = np.random.default_rng(seed)
    shapes = {"conv": (32, 3, 1, 1), "matmul": (32, 24), "gemm": (16, 24), "boxes": (16, 4)}
    return {
        name: generator.uniform(0.7, 1, shape).astype(np.float32) * generator.uniform(0.1, 1)
        for name, shape in shapes.items()
    }


def write_model(path, weights):
    helper = onnx.helper
    nodes = [
        helper.make_node("Conv", ["images", "conv"], ["a"], "conv"),
        helper.make_node("Relu", ["a"], ["b"], "relu"),
        helper.make_node("Transpose", ["b"], ["c"], "transpose", perm=[0, 2, 3, 1]),
        helper.make_node("MatMul", ["c", "matmul"], ["d"], "matmul"),
        helper.make_node("Flatten", ["d"], ["e"], "flatten", axis=3),
        helper.make_node("Gemm", ["e", "gemm"], ["f"], "gemm", transB=1),
        helper.make_node("MatMul", ["f", "boxes"], ["output"], "boxes"),
    ]
    inputs = [
        helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, "height", "width"]),
        helper.make_tensor_value_info("sizes", onnx.TensorProto.INT64, [1, 2]),
    ]
    output = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [None, 4])
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "layers", inputs, [output], tensors)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def make_inputs(height, width):
    images = np.random.default_rng(0).uniform(150, 250, (1, 3, height, width)).astype(np.float32)
    images[..., 0, 0] = 255
    return images, np.array([[height, width]])


def quantize_model(directory, weights):
    write_model(directory / "fp32.onnx", weights)
    quantizer = Quantizer(directory / "fp32.onnx", [make_inputs(4, 5)])
    (directory / "int8.onnx").write_bytes(quantizer.quantize_layers(quantizer.layers))
    return quantizer.layers, directory / "int8.onnx"


def test_layers_exclude_narrow_matmuls_and_count_multiply_adds(tmp_path):
    layers, _ = quantize_model(tmp_path, make_weights(0))
    assert layers == [
        (("conv", "relu"), 20 * 3 * 32),
        (("matmul",), 20 * 32 * 24),
        (("gemm",), 20 * 24 * 16),
    ]


@pytest.mark.parametrize("runtime_name", RUNTIMES)
@pytest.mark.parametrize("seed", range(2))
def test_int8_does_not_saturate_at_any_input_shape(runtime_name, seed, tmp_path):
    weights = make_weights(seed)
    runtime = open_runtime(quantize_model(tmp_path, weights)[1], None, runtime_name)
    for size in ((4, 5), (7, 3)):
        images, sizes = make_inputs(*size)
        expected = images[0].reshape(3, -1).T @ weights["conv"][:, :, 0, 0].T
        expected = expected @ weights["matmul"] @ weights["gemm"].T @ weights["boxes"]
        actual = runtime.run(images, sizes)["output"]
        np.testing.assert_allclose(actual, expected, rtol=0.02)
        assert not np.allclose(actual, expected, rtol=1e-4)


def test_openvino_runs_int8_matmuls_as_convolutions_and_never_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(openvino_runtime, "has_bf16", lambda core: True)
    _, path = quantize_model(tmp_path, make_weights(0))
    runtime = open_runtime(path, None, "openvino")
    op_types = [node.get_type_name() for node in runtime._model.get_ordered_ops()]
    assert op_types.count("Convolution") == 3
    assert op_types.count("MatMul") == 1
    assert runtime.precision == "fp32"
    with pytest.raises(InputError, match="must be fp32 for OpenVINO with an INT8 file"):
        open_runtime(path, "bf16", "openvino")
