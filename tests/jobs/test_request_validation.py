"""Every setting takes effect, or is rejected."""

import pytest

from tools.toys import make_tiny_config

from ..support.runs import resolve_training, write_user_config


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("lr=1e-5", "meant to be optim_wrapper.optimizer.lr"),
        ("batch_size=4", "meant to be train_dataloader.batch_size"),
        ("load_form=w.pth", "meant to be 'load_from'"),
        ("train_cfg.max_epoch=3", "meant to be 'train_cfg.max_epochs'"),
        ("auto_scale_lr.enabled=True", "meant to be 'auto_scale_lr.enable'"),
        ("model.test_cfg.max_per_image=5", "only max_per_img"),
        ("recipe.epoch=5", "meant to be 'epochs'"),
        ("train_cfg.max_epochs=0", "above 0"),
        ("device=gpu", "Choose one of cpu"),
        ("precision=half", "precision='half' is not supported"),
    ],
)
def test_ineffective_setting_is_rejected_in_one_line(
    option, message, shapes, tmp_path, run_command
):
    error = run_command(
        "train",
        write_user_config(tmp_path, shapes),
        "--work-dir",
        tmp_path,
        "--cfg-options",
        option,
        status=2,
    )
    assert message in error
    assert error.count("\n") == 1


def test_pipeline_variable_override_takes_effect(shapes, tmp_path):
    config = make_tiny_config("detr_r50")
    config.merge_from_dict(
        {"data_root": str(shapes), "work_dir": str(tmp_path), "train_pipeline.2.prob": 0.25}
    )
    assert resolve_training(config).config.train_dataloader.dataset.pipeline[2].prob == 0.25
