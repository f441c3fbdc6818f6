"""Assertions and helpers for exported ONNX files."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from torch._logging._internal import trace_log

from detr_plugins import Predictor
from detr_plugins.acceleration.preprocessing import round_up_size
from detr_plugins.runtimes import export, openvino_runtime
from detr_plugins.runtimes.export_ties import TopKReplay, open_with_topk_recorder
from detr_plugins.runtimes.openvino_runtime import has_bf16

from .dependencies import require_library
from .models import make_batch
from .runs import ROOT

RELEASED_DIRECTORY = ROOT / "tests/released/0.2.0"
RELEASED_ONNX_PATH = RELEASED_DIRECTORY / "model.onnx"


def run_onnx_example(onnx_path, image_path, capsys):
    """Run docs/examples/onnx_only.py, and return the names, scores and boxes that it prints."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "argv", ["onnx_only.py", str(onnx_path), str(image_path)])
        monkeypatch.setitem(sys.modules, "detr_plugins", None)  # The example must import neither.
        monkeypatch.setitem(sys.modules, "torch", None)
        runpy.run_path(str(ROOT / "docs/examples/onnx_only.py"))
    return zip(*map(json.loads, capsys.readouterr().out.splitlines()), strict=True)


def reuse_dynamic_trace(monkeypatch):
    """Make a fixed-size export reuse the dynamic graph, as tracing is 90% of the export time."""
    trace_model = export._trace_model
    programs = []
    monkeypatch.setattr(trace_log, "handlers", [])  # With pytest's handlers, torch logs each graph.

    def trace_or_reuse(model, size):
        if size is None:
            programs.append(trace_model(model, None))
        else:
            onnx_ir = require_library("onnx_ir")
            images, sizes = programs[0].model.graph.inputs
            images.shape = onnx_ir.Shape([1, 3, *size])
            sizes.shape = onnx_ir.Shape([1, 2])
        return programs[0]

    monkeypatch.setattr(export, "_trace_model", trace_or_reuse)


def assert_close_in_bf16(onnx_path, image_path, expected, monkeypatch):
    """Compare OpenVINO's bf16 scores with those of the result `expected`, if the CPU has bf16."""
    if has_bf16(require_library("openvino").Core()):
        monkeypatch.setattr(openvino_runtime, "has_bf16", has_bf16)
        actual = Predictor(onnx_path, threshold=0)(image_path)
        assert not np.array_equal(actual.scores, expected.scores)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=0.05)


def assert_portable(onnx_path):
    """Assert standard operators only, no sequence operators, and complete metadata."""
    model = require_library("onnx").load(onnx_path)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    assert not [node.op_type for node in model.graph.node if "Sequence" in node.op_type]
    assert {entry.key for entry in model.metadata_props} >= {
        *("classes", "preparation", "pad_to_multiple", "threshold"),
        *("pixel_range", "things", "trained_on"),
    }


@torch.no_grad()
def assert_padded_batch_equals_pytorch(model, onnx_path):
    """Compare both runtimes with PyTorch on a batch whose padding is not zero."""
    sizes = [(96, 160), (70, 101), (90, 33), (96, 96)]
    padded_size = round_up_size(sizes[0], model.data_preprocessor.pad_size_divisor)
    batch = make_batch(sizes, [0] * 4)
    images = np.full((4, 3, *padded_size), 77, np.float32)
    for padded_image, image in zip(images, batch["inputs"], strict=True):
        padded_image[:, : image.shape[1], : image.shape[2]] = image.flip(0)
    for runtime, tolerance in (("onnxruntime", 1e-5), ("openvino", 1e-4)):
        require_library(runtime)
        recorder = open_with_topk_recorder(onnx_path, runtime).runtime
        actual = recorder.run(images, np.array(sizes))
        with TopKReplay(recorder.topk_indices, tolerance):
            output = model(**model.data_preprocessor(batch), mode="tensor")
            max_detections = model.test_cfg["max_per_img"]
            expected = model.bbox_head.detect(output.logits[-1], output.boxes[-1], max_detections)
        class_scores = actual.get("class_scores", actual["scores"])
        np.testing.assert_allclose(np.sort(class_scores), np.sort(expected.scores), atol=tolerance)
        best_box = (expected.xyxy_boxes[1, 0] * torch.tensor([101, 70] * 2)).numpy()
        assert abs(actual["boxes"][1] - best_box).max(1).min() < 200 * tolerance
