"""The validation loss, and the detection of non-finite gradients."""

import pytest
import torch

from ..support.models import compute_losses
from ..support.runs import build_runner, make_run_config, read_logged_values
from .marks import CPU_ONLY

CONFIG_NAME = "deformable_detr_r50"


@pytest.mark.slow
@CPU_ONLY
def test_validation_loss_is_logged_and_does_not_change_ap(shapes, tmp_path):
    runners = [
        build_runner(
            make_run_config(
                CONFIG_NAME, shapes, tmp_path / str(is_enabled), validation_loss=is_enabled
            )
        )
        for is_enabled in (False, True)
    ]
    model = [runner.train() for runner in runners][1].eval()
    assert read_logged_values(tmp_path / "True", "coco/bbox_mAP") == read_logged_values(
        tmp_path / "False", "coco/bbox_mAP"
    )
    batch_losses = [
        compute_losses(model, batch)["loss_bbox"].item() for batch in runners[1].val_dataloader
    ]
    assert read_logged_values(tmp_path / "True", "val_loss_bbox") == pytest.approx(
        [sum(batch_losses) / 4]
    )


@pytest.mark.slow
def test_persistent_nans_stop_the_run_and_name_their_source(shapes, tmp_path):
    runner = build_runner(
        make_run_config(
            CONFIG_NAME, shapes, tmp_path, 2, **{"default_hooks.non_finite.patience": 3}
        )
    )
    runner.model.transformer.encoder[0].feed_forward.branch.activation.register_forward_hook(
        lambda *call: call[2] * torch.nan
    )
    with pytest.raises(
        FloatingPointError, match=r"the output of transformer\.encoder\.0\.feed_forward"
    ):
        runner.train()
    assert all(parameter.isfinite().all() for parameter in runner.model.parameters())
