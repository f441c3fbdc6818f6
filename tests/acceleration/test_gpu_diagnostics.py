import pytest
import torch

from detr_plugins.acceleration.gpu_diagnostics import run_gpu_diagnostics
from tools.toys import make_tiny_config

from ..support.models import build_model


@pytest.mark.slow
def test_diagnostics_report_the_self_check_and_both_steps(checked_components):
    report = dict(run_gpu_diagnostics(build_model(make_tiny_config("detr_r50")), (64, 96)))
    assert report["torch"] == torch.__version__
    assert report["self-check"].startswith("passed")
    assert "times as fast" in report["tuned step"]
