"""The checkpoint and the weights from which a run starts."""

import pytest
import torch
from mmengine import Config

from ..support.models import build_tiny_model
from ..support.runs import build_job, load_state_dict, make_run_config

CONFIG_NAME = "deformable_detr_r50"


@pytest.mark.slow
def test_resume_without_checkpoint_starts_from_configured_weights(shapes, tmp_path, log_messages):
    initial_state = build_tiny_model(CONFIG_NAME).state_dict()
    torch.save(initial_state, tmp_path / "start.pth")
    make_run_config(
        CONFIG_NAME, shapes, tmp_path / "run", load_from=str(tmp_path / "start.pth")
    ).dump(tmp_path / "config.py")
    config = Config.fromfile(tmp_path / "config.py")
    config.resume = True  # --resume sets both values.
    config.load_from = None
    build_job(config).train()
    assert load_state_dict(tmp_path / "run/epoch_1.pth")["backbone.conv1.weight"].equal(
        initial_state["backbone.conv1.weight"]
    )
    assert any("Nothing to resume" in line for line in log_messages)
