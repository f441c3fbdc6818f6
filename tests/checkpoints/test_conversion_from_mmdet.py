"""The `convert` command, from MMDetection's DETR models to `SetPredictionDetector`."""

import numpy as np
import pytest
import torch
from mmengine import Config

from detr_plugins import Predictor
from detr_plugins.configuration.configs import load_config
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from tools.toys import MMDET_CONFIGS, make_tiny_mmdet_config

from ..support.models import build_model, perturb_weights
from ..support.runs import CLASSES, build_job


@pytest.mark.slow
def test_convert_moves_mmdet_weights_to_an_equivalent_trainable_model(
    shapes, tmp_path, run_command
):
    mmdet_config = make_tiny_mmdet_config("dino")
    mmdet_config.model.bbox_head.loss_iou.type = "CIoULoss"
    mmdet_config.test_dataloader.dataset.pipeline[1].scale = (96, 96)
    mmdet_config_path = tmp_path / "original.py"
    mmdet_config.dump(mmdet_config_path)
    mmdet_model = build_model(mmdet_config)
    mmdet_model.init_weights()
    state_dict = perturb_weights(mmdet_model).state_dict()
    mmdet_weights = tmp_path / "original.pth"
    meta = {"dataset_meta": {"classes": CLASSES}}
    torch.save({"state_dict": state_dict, "meta": meta}, mmdet_weights)

    weights = tmp_path / "converted.pth"
    config_path = tmp_path / "converted.py"
    arguments = ["convert", mmdet_weights, "--config", mmdet_config_path, "--out", weights]
    assert "Not carried over: model.bbox_head.loss_iou.type" in run_command(*arguments)
    run_command(*arguments, status=2)  # It would overwrite the first output.
    models = [(mmdet_weights, mmdet_config_path), (weights,), (weights, config_path)]
    expected, *results = (
        Predictor(*model, threshold=0, precision="fp32")(shapes / "val/00001.png")
        for model in models
    )
    for actual in results:
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)

    config = Config.fromfile(config_path)
    config.train_dataloader.update(num_workers=0, persistent_workers=False)
    config.train_dataloader.dataset.update(
        data_root=str(shapes),
        ann_file="annotations/instances_val.json",
        data_prefix={"img": "val"},
        metainfo={"classes": CLASSES},
        filter_cfg=None,
        pipeline=[config.train_pipeline[index] for index in (0, 1, -1)],
    )
    config.merge_from_dict(
        {
            "work_dir": str(tmp_path),
            "train_cfg.max_epochs": 1,
            "val_dataloader": None,
            "val_cfg": None,
            "val_evaluator": None,
        }
    )
    assert type(build_job(config).train()).__name__ == "SetPredictionDetector"


@pytest.mark.parametrize(
    "config_name",
    [
        *MMDET_CONFIGS.values(),
        "dino/dino-4scale_r50_improved_8xb2-12e_coco.py",
        "dino/dino-5scale_swin-l_8xb2-12e_coco.py",
    ],
)
def test_unmodified_mmdet_config_reports_no_dropped_settings(config_name):
    assert convert_mmdet_config(load_config(f"mmdet::{config_name}"))[1] == []


def test_unsupported_model_type_is_reported(tmp_path, run_command):
    config = "mmdet::conditional_detr/conditional-detr_r50_8xb2-50e_coco.py"
    options = ["--config", config, "--out", tmp_path / "converted.pth"]
    assert "ConditionalDETR is not supported" in run_command("convert", "w.pth", *options, status=2)
