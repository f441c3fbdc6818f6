"""Behavior that depends on the operating system, the processor or the device."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from detr_plugins.acceleration.optimizer import GuardedOptimWrapper
from detr_plugins.acceleration.rewrites.compute_model import ComputeModel
from detr_plugins.acceleration.rewrites.onednn_prepack import PrepackedConv
from detr_plugins.jobs.runtime_overrides import choose_worker_count

from ..support.models import build_tiny_model


def test_non_finite_step_is_skipped_on_the_host_if_the_fused_optimizer_ignores_found_inf():
    mps_parameter = SimpleNamespace(device=torch.device("mps"))
    parameter = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([parameter], fused=True)
    optimizer.param_groups[0]["params"].insert(0, mps_parameter)
    wrapper = GuardedOptimWrapper(optimizer=optimizer, clip_grad={"max_norm": 0.1})
    del optimizer.param_groups[0]["params"][0], wrapper._parameters[0]
    parameter.grad = torch.tensor([torch.nan, 1])
    wrapper.step()
    assert parameter.tolist() == [1, 1]
    parameter.grad = torch.tensor([3.0, 4])
    wrapper.step()
    assert parameter.grad.tolist() == pytest.approx([0.06, 0.08])
    assert not hasattr(optimizer, "found_inf")


@pytest.mark.parametrize(
    ("system", "machine", "is_fused"),
    [
        ("Linux", "x86_64", True),
        ("Windows", "AMD64", True),
        ("Linux", "aarch64", False),
        ("Linux", "ppc64le", False),
        ("Windows", "ARM64", False),
        ("Darwin", "arm64", False),
        ("Darwin", "x86_64", False),
    ],
)
def test_onednn_convolutions_are_fused_only_on_x86(system, machine, is_fused, monkeypatch):
    model = build_tiny_model("detr_r50").eval()
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: True)
    modules = ComputeModel(model, torch.float32).model.modules()
    assert any(isinstance(module, PrepackedConv) for module in modules) == is_fused


@pytest.mark.parametrize(
    ("core_count", "batch_size", "expected"),
    [(1, 2, 1), (4, 32, 3), (16, 2, 8), (16, 32, 15), (96, 128, 32)],
)
def test_worker_count_depends_on_core_count_and_batch_size(core_count, batch_size, expected):
    assert choose_worker_count(core_count, batch_size) == expected
