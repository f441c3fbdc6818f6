"""Resuming a run, and choosing its device."""

import pytest
import torch

from ..support.runs import build_job, make_run_config, read_logged_values
from .marks import DEVICES

CONFIG_NAME = "deformable_detr_r50"


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_resumed_tuned_run_matches_uninterrupted_eager_run(device, shapes, tmp_path):
    def make_config(run_name, epochs, **options):
        config = make_run_config(CONFIG_NAME, shapes, tmp_path / run_name, epochs, **options)
        del config.train_dataloader.dataset.pipeline[2]  # RandomFlip
        config.param_scheduler[0].update(milestones=[2], end=4)
        return config

    build_job(make_config("plain", 4, tuned=False)).train()
    build_job(make_config("tuned", 1)).train()
    build_job(make_config("tuned", 4, resume=True)).train()
    assert read_logged_values(tmp_path / "tuned", "lr") == pytest.approx([2e-4] * 8 + [2e-5] * 8)
    tolerance = 0.05 if torch.cuda.is_available() else 1e-5  # A GPU uses bf16.
    assert read_logged_values(tmp_path / "tuned") == pytest.approx(
        read_logged_values(tmp_path / "plain"), rel=tolerance
    )
    optimizer_state = torch.load(tmp_path / "tuned/epoch_4.pth", weights_only=True)["optimizer"][
        "state"
    ]
    assert {int(state["step"]) for state in optimizer_state.values()} == {16}
    assert sorted(path.name for path in (tmp_path / "tuned").glob("epoch_*")) == [
        f"epoch_{epoch}.pth" for epoch in (2, 3, 4)
    ]


def test_runner_uses_the_same_default_device_as_prediction(shapes, tmp_path, monkeypatch):
    """mmengine would choose MPS, while the plan and the loader were made for the CPU."""
    monkeypatch.setattr("mmengine.runner.runner.get_device", lambda: "meta")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = build_job(make_run_config("detr_r50", shapes, tmp_path)).train()
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
