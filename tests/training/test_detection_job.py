"""Runs as `mim train` and `mim test` start them, in this process."""

import json

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner
from torch.testing import assert_close

from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration.configs import load_config
from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.errors import InputError
from detr_plugins.evaluation.predictions_file import read_predictions
from detr_plugins.evaluation.scoring import evaluate_detections
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from detr_plugins.layers.activation_checkpointing import has_activation_checkpointing
from tools.toys import make_tiny_config, make_tiny_mmdet_config

from ..support.models import build_model, build_tiny_model, compute_losses, make_batch
from ..support.runs import (
    CLASSES,
    ROOT,
    build_job,
    build_mim_job,
    build_runner,
    load_state_dict,
    make_run_config,
    read_logged_values,
)
from .marks import CPU_ONLY, DEVICES

CONFIG_NAME = "deformable_detr_r50"


def test_default_config_matches_paper_recipe():
    config = load_config(CONFIG_NAME)
    assert (config.data_root, config.model.backbone.init_cfg.checkpoint) == (
        "data/coco",
        "timm/resnet50.tv_in1k",
    )
    assert (config.train_cfg.max_epochs, config.param_scheduler[0].milestones) == (50, [40])
    model = build_tiny_model(CONFIG_NAME)
    groups = build_optim_wrapper(model, config.optim_wrapper).optimizer.param_groups
    assert [group["lr"] for group in groups] == pytest.approx([2e-4, 2e-5])
    reduced_lr_names = {
        name
        for name, parameter in model.named_parameters()
        if any(parameter is member for member in groups[1]["params"])
    }
    keywords = ("backbone", "sampling_offsets", "reference_points")
    assert reduced_lr_names == {
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and any(keyword in name for keyword in keywords)
    }


def test_optim_wrapper_matches_reference_adamw_with_clipping():
    config = make_tiny_config(CONFIG_NAME)
    model = build_tiny_model(CONFIG_NAME).train()
    reference_model = build_tiny_model(CONFIG_NAME).train()
    config.optim_wrapper.update(
        paramwise_cfg=None, optimizer={"type": "AdamW", "lr": 1e-3, "eps": 1e-3}
    )
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    optimizer = torch.optim.AdamW(reference_model.parameters(), 1e-3, eps=1e-3, weight_decay=1e-4)
    for seed in range(3):
        model.train_step(make_batch(seed=seed), wrapper)
        optimizer.zero_grad()
        sum(compute_losses(reference_model, make_batch(seed=seed)).values()).backward()
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 0.1)
        optimizer.step()
    assert_close(model.state_dict(), reference_model.state_dict(), atol=2e-6, rtol=0)


@pytest.mark.slow
@CPU_ONLY
def test_same_seed_gives_identical_weights(shapes, tmp_path):
    for run_name in "ab":
        build_job(
            make_run_config(
                CONFIG_NAME, shapes, tmp_path / run_name, **{"model.transformer.dropout": 0.1}
            )
        ).train()
    assert_close(
        load_state_dict(tmp_path / "a/epoch_1.pth"),
        load_state_dict(tmp_path / "b/epoch_1.pth"),
        rtol=0,
        atol=0,
    )


@pytest.mark.slow
def test_amp_activation_checkpointing_and_accumulation_take_effect(shapes, tmp_path, log_messages):
    config = make_run_config(CONFIG_NAME, shapes, tmp_path, activation_checkpointing=True)
    # --amp sets `type` and `loss_scale`.
    config.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic", accumulative_counts=2)
    config.auto_scale_lr.enable = True
    runner = build_runner(config)
    observed_modes = set()
    runner.model.neck.convs[0].conv.register_forward_hook(
        lambda *call: observed_modes.add((call[0].training, call[2].dtype))
    )
    runner.train()
    assert (True, torch.bfloat16) in observed_modes
    assert (True, torch.float32) not in observed_modes
    assert read_logged_values(tmp_path, "lr")[0] == pytest.approx(2e-4 * 4 / 32)
    assert {int(state["step"]) for state in runner.optim_wrapper.optimizer.state.values()} == {2}
    assert any("total batch size is 4, and the recipe's is 32" in line for line in log_messages)
    assert has_activation_checkpointing(runner.model.backbone)
    assert has_activation_checkpointing(runner.model.transformer)


@pytest.mark.slow
def test_testing_on_unsplit_annotation_file_uses_held_out_images(shapes, tmp_path, log_messages):
    annotation_path = shapes / "annotations/instances_train.json"
    build_job(
        make_run_config(CONFIG_NAME, annotation_path, tmp_path, classes=["disc", "square"])
    ).train()
    metrics = build_job(
        make_run_config(
            CONFIG_NAME, annotation_path, tmp_path, load_from=str(tmp_path / "best.pth")
        )
    ).test()
    assert [metrics["coco/bbox_mAP"]] == pytest.approx(
        read_logged_values(tmp_path, "coco/bbox_mAP")[:1]
    )
    assert any(line.startswith("test: 2 images") and "held out" in line for line in log_messages)


@pytest.mark.slow
def test_mmengine_runner_trains_and_resumes_with_explicit_paths(shapes, tmp_path):
    config = make_run_config(CONFIG_NAME, "unused", tmp_path, experiment_name="stock")
    del config.default_hooks["report"], config.visualizer["name"]
    for split in ("train", "val"):
        config[f"{split}_dataloader"].dataset.update(
            ann_file=str(shapes / f"annotations/instances_{split}.json"),
            data_prefix={"img": str(shapes / split)},
            metainfo={"classes": ("disc", "square", "triangle")},
        )
    Runner.from_cfg(config).train()
    config.merge_from_dict({"resume": True, "train_cfg.max_epochs": 2})
    assert Runner.from_cfg(config).train()
    assert len(read_logged_values(tmp_path)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["retinanet_dpt_tiny", "mask_rcnn_dpt_tiny", "detr_dpt_small", "dino_dpt_tiny"]
)
def test_dpt_configs_train_in_bf16_and_test(name, device, shapes, tmp_path):
    options = {
        "optim_wrapper.bf16": True,
        "train_dataloader.dataset.indices": 2,
        "model.backbone.arch": "tiny",
    }
    if "rcnn" in name:
        options |= {"model.train_cfg.rcnn.sampler.num": 8, "model.test_cfg.rpn.max_per_img": 8}
        options |= {"model.test_cfg.rcnn.max_per_img": 3, "model.roi_head.mask_head.num_convs": 1}
    if "retinanet" in name:  # Without native bf16, each wide convolution takes a second.
        options["model.bbox_head.stacked_convs"] = 1
    options["default_hooks.checkpoint"] = {"save_best": None, "save_optimizer": False}
    if name.startswith(("retinanet", "mask_rcnn")):
        options[f"model.test_cfg.{'rcnn.' * ('rcnn' in name)}score_thr"] = 0.0
    options |= {
        f"{split}_evaluator.outfile_prefix": str(tmp_path / split) for split in ("val", "test")
    }
    build_job(make_run_config(name, shapes, tmp_path, **options)).train()
    options |= {"load_from": str(tmp_path / "epoch_1.pth"), "precision": "bf16"}
    metrics = build_job(make_run_config(name, shapes, tmp_path, **options)).test()
    assert torch.tensor(read_logged_values(tmp_path)).isfinite().all()
    validated, tested = (json.loads(file.read_text()) for file in tmp_path.glob("*.bbox.json"))
    assert len(tested) == len(validated) > 0
    assert tested == validated or torch.cuda.is_available()
    assert ("coco/segm_mAP" in metrics) == ("rcnn" in name)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_panoptic_head_trains_on_a_frozen_detector(device, shapes, tmp_path):
    width_options = {"model.transformer.width": 128, "model.neck.out_channels": 128}
    build_job(
        make_run_config("detr_r50_panoptic_boxes", shapes, tmp_path / "boxes", **width_options)
    ).train()
    with pytest.raises(InputError, match="frozen detector"):
        build_job(make_run_config("detr_r50_panoptic", shapes, tmp_path / "masks")).train()
    options = {
        "load_from": str(tmp_path / "boxes/epoch_1.pth"),
        "model.test_cfg.mask_threshold": 0.0,
        "optim_wrapper.optimizer.lr": 1e-3,
    }
    build_job(
        make_run_config("detr_r50_panoptic", shapes, tmp_path / "masks", 4, **options)
    ).train()
    detector_state = load_state_dict(tmp_path / "boxes/epoch_1.pth")
    panoptic_state = load_state_dict(tmp_path / "masks/epoch_4.pth")
    assert_close(
        {key: panoptic_state[key] for key in detector_state}, detector_state, rtol=0, atol=0
    )
    mask_losses = read_logged_values(tmp_path / "masks", "loss_mask")
    assert sum(mask_losses[-4:]) < sum(mask_losses[:4])
    assert len(read_logged_values(tmp_path / "masks", "coco_panoptic/PQ")) == 4


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, True])
def test_mmdet_config_accepts_data_weights_and_epochs(converted, shapes, tmp_path, run_command):
    config = make_tiny_mmdet_config("detr")
    (convert_mmdet_config(config)[0] if converted else config).dump(tmp_path / "c.py")
    torch.save(build_model(config).state_dict(), tmp_path / "w.pth")
    flags = [
        "--data",
        shapes,
        "--weights",
        tmp_path / "w.pth",
        "--epochs",
        2,
        "--size",
        64,
        "--work-dir",
        tmp_path / "run",
    ]
    run_command(
        "train",
        tmp_path / "c.py",
        *flags,
        "--cfg-options",
        "default_hooks.report=None",
        "train_dataloader.num_workers=0",
    )
    checkpoint = read_checkpoint(tmp_path / "run/epoch_2.pth")
    assert (checkpoint.class_names, checkpoint.meta["iter"]) == (list(CLASSES), 8)


def test_attribute_error_in_job_resolution_propagates(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "detr_plugins.training.detection_job.resolve_training_job", lambda *_: None.real_cause
    )
    with pytest.raises(AttributeError, match="real_cause"):
        build_job(make_run_config("detr_r50", shapes, tmp_path)).train()


@pytest.mark.slow
def test_evaluator_accepts_mmdet_arguments(trained_model, tmp_path):
    weights, data = trained_model
    options = {
        "data_root": str(data),
        "load_from": str(weights),
        "test_evaluator.outfile_prefix": str(tmp_path / "r"),
    }
    options["test_dataloader.dataset.pipeline.2.scale"] = (64, 64)
    config_path = ROOT / "tests/released/0.1.0/run/tiny.py"
    metrics = build_mim_job(
        config_path, tmp_path, **options, **{"test_evaluator.classwise": True}
    ).test()
    assert np.mean([metrics[f"coco/{name}_precision"] for name in CLASSES]) == pytest.approx(
        metrics["coco/bbox_mAP"]
    )
    (tmp_path / "r.bbox.json").unlink()
    assert (
        build_mim_job(
            config_path, tmp_path, **options, **{"test_evaluator.format_only": True}
        ).test()
        == {}
    )
    labels = read_annotations(data / "annotations/instances_val.json")
    rescored_metrics = evaluate_detections(
        labels, read_predictions(tmp_path / "r.bbox.json", labels), True
    ).metrics
    assert 0.5 < rescored_metrics["AP"] == pytest.approx(metrics["coco/bbox_mAP"])


@pytest.mark.slow
def test_bf16_is_the_default_with_native_support(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "detr_plugins.acceleration.execution_plan.has_native_bf16", lambda device: True
    )
    for precision, dtype in (("auto", torch.bfloat16), ("fp32", torch.float32)):
        runner = build_runner(
            make_run_config("detr_r50", shapes, tmp_path, precision=precision, validation_loss=True)
        )
        observed_dtypes = set()
        runner.model.neck.convs[0].conv.register_forward_hook(
            lambda *call, observed_dtypes=observed_dtypes: observed_dtypes.add(call[2].dtype)
        )
        runner.train()
        assert observed_dtypes == {dtype}
