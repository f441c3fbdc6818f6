"""Resolving new jobs, and jobs that follow an earlier run."""

import math
import shutil
from pathlib import Path

import pytest
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import DATASETS
from mmengine import Config

import detr_plugins
from detr_plugins.configuration.accessors import get_long_edge, get_preprocessing
from detr_plugins.configuration.configs import load_config
from detr_plugins.errors import InputError
from detr_plugins.inference.predictor import Predictor
from detr_plugins.jobs import resolve
from tools.toys import make_tiny_config

from ..support.runs import (
    ROOT,
    build_job,
    build_mim_job,
    build_runner,
    copy_dataset,
    make_run_config,
    read_logged_values,
    save_untrained_checkpoint,
)

CONFIG_NAME = "deformable_detr_r50"


def rename_classes(content):
    for category, name in zip(content["categories"], ["1", "10", "x"], strict=True):
        category["name"] = name


@pytest.fixture
def renamed_dataset(shapes, tmp_path):
    """The shapes data set with other class names."""
    partly_renamed_dataset = copy_dataset(shapes, tmp_path / "half", rename_classes, "train")
    return copy_dataset(partly_renamed_dataset, tmp_path / "other", rename_classes, "val")


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    """The path of a user's config, and the work directory of a fine-tuning run of it."""
    directory = tmp_path_factory.mktemp("finished")
    config = make_tiny_config("detr_r50")
    config.default_hooks.report = None
    config.default_hooks.logger.interval = 4
    config.dump(directory / "my.py")
    weights = save_untrained_checkpoint("detr_r50", directory)
    detr_plugins.train(
        directory / "my.py",
        shapes,
        weights,
        work_dir=directory / "run",
        epochs=2,
        size=64,
        patience=9,
        precision="fp32",
    )
    return directory / "my.py", directory / "run"


def test_missing_data_is_reported_before_any_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(CONFIG_NAME)
    config.merge_from_dict(
        {"work_dir": "run", "model.backbone.init_cfg.checkpoint": "no such weights"}
    )
    with pytest.raises(InputError, match=r"data/coco.*instances_train2017\.json"):
        build_job(config).train()


def test_dpt_without_pretrained_weights_needs_explicit_init_cfg(shapes, tmp_path):
    config = load_config("retinanet_dpt_tiny")
    config.merge_from_dict({"data_root": str(shapes), "work_dir": str(tmp_path)})
    with pytest.raises(InputError, match="init_cfg=None"):
        build_job(config).train()


def test_class_names_may_be_numbers(renamed_dataset, tmp_path):
    assert build_runner(
        make_run_config("detr_r50", renamed_dataset, tmp_path, classes=[10, 1])
    ).val_dataloader.dataset.metainfo["classes"] == ("10", "1")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["option", "child", "released"])
def test_resolved_config_follows_new_data_root_under_any_runner(
    source, finished_run, renamed_dataset, tmp_path
):
    config_path = finished_run[1] / "my.py"
    options = {"data_root": str(renamed_dataset)}
    if source == "released":
        config_path = ROOT / "tests/released/0.1.0/run/tiny.py"
    if source == "child":
        (tmp_path / "child.py").write_text(
            f"_base_ = {str(config_path)!r}\ndata_root = {str(renamed_dataset)!r}"
        )
        config_path = tmp_path / "child.py"
        options = {}
    config = Config.fromfile(config_path)
    config.merge_from_dict({**options, "load_from": None, "work_dir": str(tmp_path / "run")})
    standalone_dataset = DATASETS.build(config.val_dataloader.dataset)
    for dataset in (standalone_dataset, build_runner(config).val_dataloader.dataset):
        assert dataset.metainfo["classes"] == ("1", "10", "x")
        assert dataset.get_data_info(0)["img_path"] == str(renamed_dataset / "val/00001.png")


@pytest.mark.slow
def test_resume_keeps_recipe_rescales_schedule_and_accepts_new_lr(
    finished_run, tmp_path, run_command
):
    config_path = finished_run[0]
    work_dir = shutil.copytree(finished_run[1], tmp_path / "run")
    run_command(
        "train", config_path, "--work-dir", work_dir, "--resume", "--epochs", 4, "--lr", 1e-3
    )
    learning_rates = read_logged_values(work_dir, "base_lr")
    cosine_factor = 0.05 + 0.95 * (1 + math.cos(math.pi * 11 / 16)) / 2  # At step 12 of 16.
    assert learning_rates[-2] == pytest.approx(1e-3 * cosine_factor)
    resolved = Config.fromfile(work_dir / "my.py")
    assert resolved.default_hooks.early_stopping.patience == 9
    assert get_long_edge(get_preprocessing(resolved)) == 64
    assert not resolved.resume
    assert Path(resolved.load_from).name == "detr_r50.pth"  # The config can be run again.


def test_fine_tuned_weights_keep_their_image_size_unless_overridden(
    finished_run, shapes, tmp_path, log_messages
):
    config_path = finished_run[0]
    weights = str(finished_run[1] / "best.pth")
    options = {"data_root": str(shapes), "load_from": weights}
    job = resolve.resolve_test_job(build_mim_job(config_path, tmp_path, **options).request)
    assert get_long_edge(get_preprocessing(job.config)) == 64
    options["test_dataloader.dataset.pipeline.2.scale"] = (1333, 800)
    request = build_mim_job(config_path, tmp_path, **options).request
    overridden_job = resolve.resolve_test_job(request)
    assert get_long_edge(get_preprocessing(overridden_job.config)) == 1333
    assert "the config's pipeline" in overridden_job.notes[-1]

    image = str(shapes / "val/00001.png")
    expected_scores = Predictor(weights, threshold=0)(image).scores
    assert Predictor(weights, config_path, threshold=0)(image).scores == pytest.approx(
        expected_scores
    )
    assert inference_detector(
        init_detector(config_path, weights, device="cpu"), image
    ).pred_instances.scores.tolist() == pytest.approx(expected_scores, abs=1e-4)
    inferred = DetInferencer(str(config_path), weights, "cpu", show_progress=False)(image)
    assert inferred["predictions"][0]["scores"] == pytest.approx(expected_scores, abs=1e-4)
