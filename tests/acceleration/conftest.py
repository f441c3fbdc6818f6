import pytest
import torch

from detr_plugins.acceleration.self_check import check_runner

from ..support.simulated_graphs import simulate_cuda_graphs


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def checked_components(monkeypatch):
    """The components of each self-check task. Every check passes, without a subprocess."""
    simulate_cuda_graphs(monkeypatch)
    components = []

    def pass_all_checks(task):
        components.append([check.component for check in task.checks])
        return check_runner.TaskResult(len(task.checks))

    monkeypatch.setattr(check_runner, "_run_in_subprocess", pass_all_checks)
    return components
