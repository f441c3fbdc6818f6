"""Rewrites the INT8 linear layers of an OpenVINO graph as 1×1 convolutions, with equal results.

On a CPU without VNNI, OpenVINO's INT8 matmul is slower than its fp32 one, and its INT8 convolution
is about twice as fast as either.
"""

from typing import Any

import numpy as np


def _find_source(node: Any) -> Any:
    """Return the node whose output `node` dequantizes or reshapes."""
    while node.get_type_name() in ("Multiply", "Subtract", "Convert", "Reshape"):
        node = node.input_value(0).node
    return node


def _make_convolution(ops: Any, features: Any, weights: np.ndarray, scales: np.ndarray) -> Any:
    """Return `features @ (weights * scales[:, None]).T`. Both transposes are free in NHWC layout."""
    output_count, input_count = weights.shape
    kernel = ops.convert(ops.constant(weights.reshape(output_count, input_count, 1, 1)), "f32")
    kernel = ops.multiply(kernel, scales.reshape(output_count, 1, 1, 1))
    feature_map = ops.transpose(ops.reshape(features, [1, 1, -1, input_count], False), [0, 3, 1, 2])
    output = ops.convolution(feature_map, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    leading_shape = ops.slice(ops.shape_of(features), [0], [-1], [1])
    output_shape = ops.concat([leading_shape, ops.constant([output_count], np.int64)], 0)
    return ops.reshape(ops.transpose(output, [0, 2, 3, 1]), output_shape, False)


def replace_int8_matmuls(openvino: Any, model: Any) -> None:
    """Rewrite `model` in place. `Quantizer` gives weights no zero point, and a scale per output."""
    for node in model.get_ordered_ops():
        if node.get_type_name() != "MatMul":
            continue
        dequantization = node.input_value(1).node
        constant = _find_source(dequantization)
        has_int8_weights = constant.get_output_element_type(0) == openvino.Type.i8
        has_int8_input = _find_source(node.input_value(0).node).get_type_name() == "FakeQuantize"
        if not (has_int8_weights and has_int8_input):
            continue
        weights = constant.data if node.get_attributes()["transpose_b"] else constant.data.T
        scales = _find_source(dequantization.input_value(1).node).data
        convolution = _make_convolution(
            openvino.opset13, node.input_value(0), weights.copy(), scales.copy()
        )
        node.output(0).replace(convolution.output(0))
