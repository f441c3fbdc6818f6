"""The `doctor` command."""

import pytest
import torch

from detr_plugins.cli.doctor import find_version_problems

from ..support.runs import run_process


@pytest.mark.slow
def test_doctor_prints_versions_and_the_default_backend():
    output = run_process("detr-plugins", "doctor").stdout
    assert "'auto' chooses cpu" in output
    assert torch.__version__.partition("+")[0] in output


def test_version_conflicts_are_reported():
    (problem,) = find_version_problems({"mmdet": "3.3.0", "mmcv": "2.2.0"})
    assert "below 2.2" in problem
    assert "mmcv-lite==2.1.0" in problem
    conflicting_versions = {
        "mmcv": "2.1.0",
        "mmcv-lite": "2.1.0",
        "openmim": "0.3",
        "setuptools": "82.0",
    }
    assert len(list(find_version_problems(conflicting_versions))) == 2
