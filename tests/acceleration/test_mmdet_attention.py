"""`accelerate` and `AccelerateHook`, on MMDetection's models."""

from copy import deepcopy

import pytest
import torch
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from torch.testing import assert_close

from detr_plugins import accelerate
from detr_plugins.acceleration.mmdet_attention import AcceleratedAttention
from detr_plugins.errors import InputError
from tools.toys import make_tiny_mmdet_config

from ..support.mmdet_models import make_mmdet_runner_config
from ..support.models import (
    build_model,
    build_tiny_model,
    compute_losses,
    get_gradients,
    make_batch,
    perturb_weights,
)
from ..support.runs import ROOT, read_logged_values

MIX_DIRECTORY = ROOT / "configs/mix"


def compute_loss_and_gradient(model):
    torch.manual_seed(0)
    loss = sum(compute_losses(model, make_batch()).values())
    loss.backward()
    return loss, torch.cat([gradient.flatten() for gradient in get_gradients(model).values()])


@pytest.mark.parametrize("name", ["deformable", "two_stage", "dino"])
def test_accelerate_preserves_losses_gradients_and_state_dict_keys(name):
    mmdet_model = build_model(make_tiny_mmdet_config(name))
    mmdet_model.init_weights()
    accelerated_model = deepcopy(perturb_weights(mmdet_model).train())
    assert accelerate(accelerated_model) == 4
    assert list(accelerated_model.state_dict()) == list(mmdet_model.state_dict())
    expected_loss, expected_gradient = compute_loss_and_gradient(mmdet_model)
    loss, gradient = compute_loss_and_gradient(accelerated_model)
    assert_close(loss, expected_loss)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_accelerated_mask2former_predicts_the_same_masks(shapes, tmp_path):
    config = make_mmdet_runner_config(MIX_DIRECTORY / "accelerate_mask2former.py", shapes, tmp_path)
    mmdet_model = perturb_weights(build_model(config)).eval()
    accelerated_model = deepcopy(mmdet_model)
    assert accelerate(accelerated_model) == 1
    batch = mmdet_model.data_preprocessor(make_batch())
    actual = accelerated_model(**batch, mode="tensor")
    assert_close(actual, mmdet_model(**batch, mode="tensor"), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_hook_supports_ema_resuming_and_testing(shapes, tmp_path, log_messages):
    config = make_mmdet_runner_config(MIX_DIRECTORY / "accelerate_dino.py", shapes, tmp_path)
    config.custom_hooks.insert(0, {"type": "EMAHook"})
    Runner.from_cfg(config).train()
    config.merge_from_dict({"resume": True, "train_cfg.max_epochs": 2})
    runner = Runner.from_cfg(config)
    runner.train()
    ema_model = next(hook for hook in runner.hooks if isinstance(hook, EMAHook)).ema_model
    assert len(read_logged_values(tmp_path)) == 4
    assert sum(isinstance(module, AcceleratedAttention) for module in ema_model.modules()) == 4
    checkpoint_path = tmp_path / "epoch_2.pth"
    config.merge_from_dict({"resume": False, "load_from": str(checkpoint_path)})
    assert "coco/bbox_mAP" in Runner.from_cfg(config).test()
    assert sum("AccelerateHook moved 4 attention modules" in line for line in log_messages) == 3
    assert b"detr_plugins.acceleration" not in checkpoint_path.read_bytes()
    build_model(make_tiny_mmdet_config("dino")).load_state_dict(
        torch.load(checkpoint_path)["state_dict"]
    )


def test_model_without_deformable_attention_is_rejected():
    with pytest.raises(InputError, match="no MultiScaleDeformableAttention"):
        accelerate(build_tiny_model("detr_r50"))
