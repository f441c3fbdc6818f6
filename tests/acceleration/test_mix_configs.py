"""The configs in configs/mix and docs/examples, which combine our components with MMDetection's."""

import pytest
import torch
from mmengine.runner import Runner

from ..support.mmdet_models import make_mmdet_runner_config
from ..support.runs import ROOT, build_job, make_run_config, read_logged_values

MIX_DIRECTORY = ROOT / "configs/mix"
CONFIG_NAMES = sorted(path.stem for path in MIX_DIRECTORY.glob("*.py"))
GPU_CASES = [
    pytest.param(name, marks=pytest.mark.gpu) for name in CONFIG_NAMES if "accelerate" in name
]

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [*CONFIG_NAMES, *GPU_CASES])
def test_config_trains_under_mmengines_runner(name, shapes, tmp_path):
    config = make_mmdet_runner_config(MIX_DIRECTORY / f"{name}.py", shapes, tmp_path)
    config.default_hooks.checkpoint = None
    if "rcnn" in name:
        config.model.train_cfg.rcnn.sampler.num = 8
        config.model.test_cfg.rpn.max_per_img = 8
    if "transformer" in config.model:
        config.model.transformer.update(encoder_layers=1, decoder_layers=2, num_queries=12)
    runner = Runner.from_cfg(config)
    runner.train()
    assert len(read_logged_values(tmp_path)) == 2
    assert torch.tensor(read_logged_values(tmp_path)).isfinite().all()
    state = runner.optim_wrapper.optimizer.state
    parameters = runner.model.backbone.parameters()
    assert all(parameter in state for parameter in parameters if parameter.requires_grad)


def test_documented_variant_trains_with_the_tuned_step(shapes, tmp_path, log_messages):
    build_job(make_run_config(ROOT / "docs/examples/grid_detr.py", shapes, tmp_path, 3)).train()
    assert sum(read_logged_values(tmp_path)[-4:]) < sum(read_logged_values(tmp_path)[:4])
    assert read_logged_values(tmp_path, "loss_denoising")
    assert any("the tuned step" in line for line in log_messages)


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_detector_on_swin_trains_with_the_tuned_step(device, shapes, tmp_path):
    options = {"model.backbone.depths": (2, 2, 2, 2), "default_hooks.checkpoint": None}
    build_job(
        make_run_config(MIX_DIRECTORY / "detector_on_swin.py", shapes, tmp_path, **options)
    ).train()
    assert len(read_logged_values(tmp_path)) == 4
    assert torch.tensor(read_logged_values(tmp_path)).isfinite().all()
