"""Importing optional libraries."""

from types import SimpleNamespace

import pytest

from detr_plugins import Predictor, optional
from detr_plugins.errors import InputError

from .support.runs import ROOT


def test_missing_library_error_names_the_library_and_the_fix(monkeypatch):
    monkeypatch.setattr(optional, "find_spec", lambda name: None)
    for version, expected_fix in (
        ((3, 14), "pip install onnxruntime$"),
        ((3, 15), "no build for this Python"),
    ):
        monkeypatch.setattr(optional, "sys", SimpleNamespace(version_info=version))
        with pytest.raises(InputError, match=f"^That runtime needs onnxruntime.*{expected_fix}"):
            Predictor(ROOT / "tests/released/0.2.0/model.onnx", runtime="onnxruntime")
