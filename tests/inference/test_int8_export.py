import json
import re
import shutil

import pytest

from detr_plugins import evaluate, export_int8, export_onnx, load_detector
from detr_plugins.errors import InputError
from detr_plugins.inference import int8_export
from detr_plugins.runtimes import sensitivity
from detr_plugins.runtimes.quantization import Quantizer
from tools.shapes import write_shapes_dataset

from ..support.dependencies import require_library
from ..support.exports import assert_portable
from ..support.runs import ROOT

onnx = require_library("onnx")
require_library("onnxruntime")
require_library("openvino")
RELEASED_DIRECTORY = ROOT / "tests/released/0.3.0"
WEIGHTS = RELEASED_DIRECTORY / "best.pth"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), 6, 8, [(64, 64)])


@pytest.fixture
def released_export(monkeypatch):
    """Skip tracing, which other tests cover, by using the released export of `WEIGHTS`."""

    def copy_export(detector, path, size):
        shutil.copyfile(RELEASED_DIRECTORY / "model.onnx", path)

    monkeypatch.setattr(int8_export, "export_onnx", copy_export)


@pytest.fixture
def one_runtime(monkeypatch):
    monkeypatch.setattr(int8_export, "list_installed_runtimes", lambda: ["onnxruntime"])
    monkeypatch.setattr(sensitivity, "MAX_GROUP_COUNT", 2)


def corrupt_layers(monkeypatch, selection):
    """Calibrate the `selection` of layers so that all their inputs round to zero."""
    initialize = Quantizer.__init__

    def initialize_with_fault(self, *arguments):
        initialize(self, *arguments)
        names = {layer.node_names[0] for layer in self.layers[selection]}
        for node in self._model.graph.node:
            if node.name in names:
                self._ranges[node.input[0]] = tuple(
                    1e6 * bound for bound in self._ranges[node.input[0]]
                )

    monkeypatch.setattr(Quantizer, "__init__", initialize_with_fault)


@pytest.mark.slow
def test_command_prints_the_ap_of_the_file_in_both_runtimes(
    data, released_export, tmp_path, run_command
):
    path = tmp_path / "int8.onnx"
    options = "--precision", "int8", "--data", data, "--max-ap-drop", 0.2
    output = run_command("export", "--weights", WEIGHTS, "--out", path, *options)
    rows = re.findall(r"^(\w+) +(fp32|int8)  AP ([\d.]+) +[\d.]+ ms", output, re.M)
    printed_ap = {(runtime, precision): float(ap) for runtime, precision, ap in rows}
    assert len(printed_ap) == 4
    actual_ap = evaluate(path, data, split="val", runtime="onnxruntime")["AP"]
    assert printed_ap["onnxruntime", "int8"] == pytest.approx(actual_ap, abs=1e-4)
    for runtime in ("openvino", "onnxruntime"):
        assert printed_ap[runtime, "int8"] >= printed_ap[runtime, "fp32"] - 0.2 > 0

    assert_portable(path)
    model = onnx.load(path)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["precision"] == "int8"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_sensitive_layers_stay_in_fp32(data, released_export, one_runtime, tmp_path, monkeypatch):
    corrupt_layers(monkeypatch, slice(1))
    path = tmp_path / "int8.onnx"
    report = export_int8(load_detector(weights=WEIGHTS), path, data, max_ap_drop=0.2)
    assert report.int8_layer_count == report.layer_count // 2
    graph = onnx.load(path).graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    first_conv = next(node for node in graph.node if node.op_type == "Conv")
    assert dequantized
    assert first_conv.input[1] not in dequantized


@pytest.mark.slow
def test_nothing_is_written_if_ap_cannot_be_kept(
    data, released_export, one_runtime, tmp_path, monkeypatch
):
    corrupt_layers(monkeypatch, slice(None))
    with pytest.raises(InputError, match=r"was not written: .* max_ap_drop=0\.01"):
        export_int8(load_detector(weights=WEIGHTS), tmp_path / "int8.onnx", data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "int8"], "--precision int8 needs --data"),
        (["--data", "labels"], "--data applies only to --precision int8"),
        (["--max-ap-drop", 0], "--max-ap-drop applies only to --precision int8"),
    ],
)
def test_inconsistent_options_are_rejected(options, message, tmp_path, run_command):
    arguments = "export", "--weights", WEIGHTS, "--out", tmp_path / "m.onnx", *options
    assert message in run_command(*arguments, status=2)


def test_invalid_arguments_are_rejected(data, tmp_path):
    detector = load_detector(weights=WEIGHTS)
    with pytest.raises(InputError, match="max_ap_drop must be from 0 to 1, not 5"):
        export_int8(detector, tmp_path / "m.onnx", data, max_ap_drop=5)
    with pytest.raises(InputError, match="Call export_int8"):
        export_onnx(detector, tmp_path / "m.onnx", precision="int8")
