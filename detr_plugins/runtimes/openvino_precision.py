"""Mixed precision for an OpenVINO graph: features in bf16, and coordinates in fp32.

OpenVINO's built-in bf16 mode also rounds anchors and sampling points, which moves boxes by pixels.
"""

from typing import Any

_MATMUL_OPS = {"Convolution", "GroupConvolution", "MatMul", "Einsum"}
_SAMPLING_OPS = {"GridSample", "Interpolate"}  # Their inputs after the first are coordinates.
_FP32_OPS = {"Result", "Sin", "Cos", "TopK"}


def _find_fp32_nodes(nodes: list[Any]) -> set[str]:
    """Return the nodes that compute an output, angle, ranking or coordinate from the last matmul."""
    fp32_names = set()
    for node in reversed(nodes):
        op_type = node.get_type_name()
        inputs = node.input_values()
        if op_type in _FP32_OPS:
            fp32_names.add(node.name)
        if node.name not in fp32_names:
            inputs = inputs[1:] if op_type in _SAMPLING_OPS else ()
        elif op_type in _MATMUL_OPS or op_type == "ShapeOf":
            inputs = ()
        fp32_names.update(value.node.name for value in inputs)
    return fp32_names


def cast_features_to_bf16(openvino: Any, model: Any) -> None:
    """Cast matmuls and the nodes after them to bf16 in place, except `_find_fp32_nodes`."""
    fp32 = openvino.Type.f32
    bf16 = openvino.Type.bf16
    float_dtypes = (fp32, bf16, openvino.Type.f16)
    nodes = model.get_ordered_ops()
    fp32_names = _find_fp32_nodes(nodes)
    for node in nodes:
        op_type = node.get_type_name()
        ports = node.inputs()[: 1 if op_type in _SAMPLING_OPS else None]
        input_dtypes = [port.get_element_type() for port in ports]
        is_bf16 = node.name not in fp32_names and (op_type in _MATMUL_OPS or bf16 in input_dtypes)
        target_dtype = bf16 if is_bf16 else fp32
        for port, dtype in zip(ports, input_dtypes, strict=True):
            if dtype in float_dtypes and dtype != target_dtype and op_type != "ShapeOf":
                converted = openvino.opset13.convert(port.get_source_output(), target_dtype)
                port.replace_source_output(converted.output(0))
        node.validate_and_infer_types()
