"""Static INT8 quantization of an exported graph to QDQ form, with ONNX Runtime's quantizer."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import deepcopy
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .exported_engine import GraphInputs
from .file_precision import PRECISION_KEY
from .onnx_runtime import create_session
from .threads import resolve_thread_count

_LINEAR_TYPES = ("MatMul", "Gemm")
_LAYER_TYPES = ("Conv", *_LINEAR_TYPES)
_MIN_FEATURE_COUNT = 16  # Narrower linear layers cost little, and most read or write coordinates.


class Layer(NamedTuple):
    """A convolution or linear layer that can be quantized."""

    node_names: tuple[str, ...]  # Its node, and the ReLU that a convolution absorbs.
    multiply_adds: float  # For the average calibration image.


def _load_optimized_model(path: Path) -> Any:
    """Apply ONNX Runtime's basic optimizations, which use standard operators, and infer shapes.

    They fuse MatMul and Add into Gemm. If that happened only on loading the quantized file, the
    Gemm would have a float bias, and run in fp32.
    """
    import onnxruntime
    from onnxruntime.quantization.quant_utils import load_model_with_shape_infer

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        optimized_path = Path(directory, "optimized.onnx")
        options.optimized_model_filepath = str(optimized_path)
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        model = load_model_with_shape_infer(optimized_path)
    standard_opsets = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard_opsets)
    return model


def _restore_float_inputs(graph: Any, float_graph: Any, int8_names: Collection[str]) -> None:
    """Let float nodes, such as residual additions, read a linear layer's input before rounding.

    The quantizer redirects every consumer of a tensor. Around convolutions that is kept, because
    it lets the runtimes store feature maps as bytes.
    """
    int8_nodes = [node for node in float_graph.node if node.name in int8_names]
    tensor_names = {node.input[0] for node in int8_nodes if node.op_type in _LINEAR_TYPES}
    for node in int8_nodes:
        if node.op_type not in _LINEAR_TYPES:
            tensor_names -= {*node.input, *node.output}
    float_inputs = {node.name: node.input for node in float_graph.node}
    for node in graph.node:
        if node.name not in int8_names:
            for index, name in enumerate(float_inputs.get(node.name, ())):
                if name in tensor_names:
                    node.input[index] = name


def _find_layer_nodes(graph: Any, weight_shapes: dict[str, list[int]]) -> list[list[Any]]:
    """Return the nodes of each layer, in topological order.

    Layers that do not depend on the pixels are skipped, as a runtime folds them into constants.
    """
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    pixel_dependent_names = {"images"}
    layers = []
    for node in graph.node:
        if node.op_type != "Shape" and pixel_dependent_names.intersection(node.input):
            pixel_dependent_names.update(node.output)
        if node.op_type not in _LAYER_TYPES or node.input[0] not in pixel_dependent_names:
            continue
        shape = weight_shapes.get(node.input[1], [])
        is_linear = len(shape) == 2 and min(shape) >= _MIN_FEATURE_COUNT
        if not (is_linear or (node.op_type == "Conv" and shape)):
            continue
        next_nodes = consumers[node.output[0]]
        has_relu = node.op_type == "Conv" and [item.op_type for item in next_nodes] == ["Relu"]
        layers.append([node, *next_nodes] if has_relu else [node])
    return layers


def _collect_statistics(
    model: Any, tensor_names: Collection[str], inputs: Sequence[GraphInputs]
) -> dict[tuple[str, str], np.ndarray]:
    """Return each tensor's 'ReduceMin', 'ReduceMax' and 'Size', averaged over `inputs`.

    The mean of the extremes, unlike the overall extreme, is not inflated by one outlier image.
    """
    import onnx

    instrumented = deepcopy(model)
    keys = [(name, op) for name in tensor_names for op in ("ReduceMin", "ReduceMax", "Size")]
    output_names = [f"{name}/{op}" for name, op in keys]
    for (name, op), output_name in zip(keys, output_names, strict=True):
        instrumented.graph.node.append(onnx.helper.make_node(op, [name], [output_name]))
        instrumented.graph.output.add(name=output_name)
    session = create_session(instrumented.SerializeToString(), resolve_thread_count(None))
    rows = []
    for images, sizes in inputs:
        outputs = session.run(output_names, {"images": images, "sizes": sizes})
        rows.append([output.item() for output in outputs])
    return dict(zip(keys, np.mean(rows, 0).astype(np.float32), strict=True))


class Quantizer:
    """Calibrates the fp32 export at `path` once, and then quantizes any subset of `layers`."""

    def __init__(self, path: Path, inputs: Sequence[GraphInputs]) -> None:
        model = _load_optimized_model(path)
        self._model = model
        weight_shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
        layer_nodes = _find_layer_nodes(model.graph, weight_shapes)
        tensor_names = {nodes[0].input[0] for nodes in layer_nodes}
        tensor_names |= {nodes[-1].output[0] for nodes in layer_nodes}
        statistics = _collect_statistics(model, sorted(tensor_names), inputs)
        self._ranges = {
            name: (statistics[name, "ReduceMin"], statistics[name, "ReduceMax"])
            for name in tensor_names
        }
        self.layers = []
        for nodes in layer_nodes:
            node = nodes[0]
            output_name = nodes[-1].output[0]
            self._ranges[node.output[0]] = self._ranges[output_name]
            shape = weight_shapes[node.input[1]]
            is_output_first = node.op_type == "Conv" or any(
                attribute.name == "transB" and attribute.i for attribute in node.attribute
            )
            fan_in = prod(shape[1:]) if is_output_first else shape[-2]
            multiply_adds = float(statistics[output_name, "Size"]) * fan_in
            self.layers.append(Layer(tuple(item.name for item in nodes), multiply_adds))

    def quantize_layers(self, layers: Collection[Layer]) -> bytes:
        """Return the content of a file in which `layers`, which must not be empty, are INT8."""
        from onnx.helper import set_model_props
        from onnxruntime import quantization

        node_names = {name for layer in layers for name in layer.node_names}
        quantizer = quantization.QDQQuantizer(
            deepcopy(self._model),
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights saturate.
            reduce_range=True,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=quantization.TensorsData(
                quantization.CalibrationMethod.MinMax, self._ranges
            ),
            nodes_to_quantize=node_names,
            nodes_to_exclude=[],
            op_types_to_quantize=[*_LAYER_TYPES, "Relu"],
            # ONNX Runtime has no integer convolution with a float output.
            extra_options={"OpTypesToExcludeOutputQuantization": _LINEAR_TYPES},
        )
        model = quantizer.quantize_model()
        _restore_float_inputs(model.graph, self._model.graph, node_names)
        quantizer.model.topological_sort()
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        del metadata["onnx.infer"]  # The quantizer's own marker. Every other value is JSON.
        set_model_props(model, metadata | {PRECISION_KEY: json.dumps("int8")})
        return model.SerializeToString()
