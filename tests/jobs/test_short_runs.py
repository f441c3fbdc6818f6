"""The settings that a run of few steps gets."""

import math
import random

import pytest
import torch

from detr_plugins import load_detector, train
from detr_plugins.configuration.accessors import get_augmentation, get_preprocessing, get_value
from detr_plugins.configuration.configs import load_config
from detr_plugins.configuration.mmdet_configs import adapt_to_detection_job
from detr_plugins.errors import InputError
from detr_plugins.jobs import resolve
from detr_plugins.jobs.request import BATCH_SIZE_KEY, LR_KEY, Request
from detr_plugins.jobs.short_runs import choose_batch_size
from tools.toys import make_tiny_config, make_tiny_mmdet_config

from ..support.runs import load_state_dict, read_logged_values, save_untrained_checkpoint

FLIP = {"type": "RandomFlip", "prob": 0.5}


@pytest.fixture
def resolve_job(shapes, tmp_path, monkeypatch):
    """Return a function that resolves a full-size config, without a download of its backbone."""
    monkeypatch.setattr(resolve, "require_backbone_weights", lambda source: None)

    def resolve_with_options(source, **options):
        config = load_config(source) if isinstance(source, str) else source
        values = {"data_root": str(shapes), "work_dir": str(tmp_path / "run"), **options}
        return resolve.resolve_training_job(Request.from_config(config).with_overrides(values))

    return resolve_with_options


def get_settings(config):
    schedulers = [scheduler["type"] for scheduler in config.param_scheduler]
    return get_value(config, BATCH_SIZE_KEY), get_value(config, LR_KEY), schedulers


def test_batch_size_is_the_largest_that_gives_enough_steps():
    generator = random.Random(0)
    for _ in range(500):
        image_count = 10 ** generator.uniform(1, 6)
        smallest, largest = generator.randint(1, 3), generator.randint(1, 128)
        candidates = [size for size in range(1, largest + 1) if image_count / size >= 1000]
        expected = max([min(smallest, largest), *candidates])
        assert choose_batch_size(image_count, smallest, largest) == expected


@pytest.mark.parametrize(
    ("name", "batch_size", "lr"),
    [("rf_detr_nano", 1, 4e-4), ("dfine_s", 2, 4e-4), ("detr_r50", 2, 2e-4), ("dino_r50", 2, 2e-4)],
)
def test_new_detector_gets_a_small_batch_a_warm_up_and_only_flips(
    name, batch_size, lr, resolve_job
):
    job = resolve_job(name, **{"recipe.epochs": 9})
    config = job.config
    assert get_settings(config) == (batch_size, lr, ["LinearLR", "CosineAnnealingLR"])
    image_count = len(job.data.get_annotations("train")[0].images)
    step_count = 9 * math.ceil(image_count / batch_size)
    assert config.param_scheduler[0].end == max(step_count // 20, 2)
    assert get_augmentation(config) == [FLIP, *get_preprocessing(config)]
    assert get_value(config, "train_dataloader.collate_fn.type") != "resizing_collate"
    assert any("flips are the only augmentation" in note for note in job.notes)


@pytest.mark.parametrize(
    "options",
    [{}, {"recipe.epochs": 10_000}, {"recipe.epochs": 1, "recipe.short_run": False}],
    ids=["the paper's length", "many steps", "turned off"],
)
def test_other_runs_keep_the_configs_recipe(options, resolve_job):
    config = resolve_job("rf_detr_nano", **options).config
    assert get_settings(config) == (4, 1e-4, [])
    assert "train_cfg" not in config.model
    assert get_augmentation(config) == get_augmentation(load_config("rf_detr_nano"))


def test_mmdetection_config_keeps_its_recipe_unless_it_is_fine_tuned(resolve_job):
    config = adapt_to_detection_job(make_tiny_mmdet_config("deformable"))
    assert get_settings(resolve_job(config, **{"recipe.epochs": 2}).config)[2] == ["MultiStepLR"]
    job = resolve_job(config, **{"recipe.epochs": 2, "recipe.fine_tune": True})
    assert get_settings(job.config) == (2, 2e-4, ["LinearLR", "CosineAnnealingLR"])


@pytest.mark.parametrize(
    ("minutes", "thread_count", "batch_size"), [(15, 1, 1), (15, 4, 2), (60, 1, 2), (60, 4, 4)]
)
def test_time_limit_and_threads_set_the_batch_size(
    minutes, thread_count, batch_size, resolve_job, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    config = resolve_job("rf_detr_nano", **{"recipe.minutes": minutes, "device": "cpu"}).config
    assert config.train_dataloader.batch_size == batch_size


def test_ranks_share_the_epochs_images(resolve_job, monkeypatch):
    job = resolve_job("dfine_s", **{"recipe.epochs": 1})
    epochs = math.ceil(12_000 / len(job.data.get_annotations("train")[0].images))
    monkeypatch.setenv("WORLD_SIZE", "3")
    batch_sizes = [
        get_settings(resolve_job("dfine_s", launcher=launcher, **{"recipe.epochs": epochs}).config)[
            0
        ]
        for launcher in ("none", "pytorch")
    ]
    assert batch_sizes == [12, 4]


def test_initial_weights_keep_their_learning_rate_and_augmentation(resolve_job, tmp_path):
    weights = str(save_untrained_checkpoint("rf_detr_nano", tmp_path))
    options = {"recipe.fine_tune": True, "recipe.epochs": 1, "load_from": weights}
    config = resolve_job(make_tiny_config("rf_detr_nano"), **options).config
    assert get_settings(config) == (1, 1e-4, ["LinearLR", "CosineAnnealingLR"])
    assert "train_cfg" not in config.model
    assert "RandomApply" in [transform["type"] for transform in get_augmentation(config)]


def test_users_values_stay(resolve_job, tmp_path):
    text = """
train_dataloader = dict(batch_size=3, collate_fn=dict(interpolation="nearest"))
optim_wrapper = dict(optimizer=dict(lr=3e-5))
param_scheduler = [dict(type="MultiStepLR", milestones=[50])]
model = dict(train_cfg=dict(freeze_backbone=False, query_groups=5))
auto_scale_lr = dict(enable=True, base_batch_size=6)
"""
    (tmp_path / "child.py").write_text(f'_base_ = "detr_plugins::rf_detr_nano.py"\n{text}')
    config = resolve_job(str(tmp_path / "child.py"), **{"recipe.epochs": 2}).config
    assert get_settings(config) == (3, 3e-5, ["MultiStepLR"])
    assert config.model.train_cfg == {"freeze_backbone": False, "query_groups": 5}
    assert config.auto_scale_lr == {"enable": True, "base_batch_size": 6}
    assert config.train_dataloader.collate_fn.interpolation == "nearest"


@pytest.mark.parametrize(
    ("options", "is_augmented"),
    [
        ({"recipe.epochs": 10}, True),
        ({"recipe.epochs": 1, "recipe.augment": True}, True),
        ({"recipe.augment": False}, False),
    ],
)
def test_augmentation_follows_the_epochs_or_the_option(options, is_augmented, resolve_job):
    transforms = get_augmentation(resolve_job("rf_detr_nano", **options).config)
    assert ("RandomApply" in [transform["type"] for transform in transforms]) == is_augmented


def test_only_a_pretrained_backbone_is_frozen(resolve_job):
    options = {"recipe.epochs": 1}
    config = resolve_job("rf_detr_nano", **options).config
    assert config.model.train_cfg == {"freeze_backbone": True, "query_groups": 3}
    config = resolve_job("rf_detr_nano", **options, **{"model.backbone.init_cfg": None}).config
    assert config.model.train_cfg == {"query_groups": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe.short_run": "no"}, "recipe.short_run must be True or False"),
        ({"recipe.augment": 0}, "recipe.augment must be True or False"),
        ({"short_run.freeze": True}, "short_run.freeze is not a setting"),
        ({"short_run.min_batch_size": 0}, "short_run.min_batch_size"),
        ({"short_run.lr": -1}, "short_run.lr"),
        ({"recipe.short_run": True, "optim_wrapper.optimizer.type": "SGD"}, "Adam or AdamW"),
    ],
)
def test_invalid_setting_is_rejected(options, message, resolve_job):
    with pytest.raises(InputError, match=message):
        resolve_job("detr_r50", **options)


@pytest.mark.slow
@pytest.mark.parametrize("resumes_with_config", [True, False])
def test_resumed_run_keeps_the_decisions_and_its_weights_do_not(
    resumes_with_config, shapes, tmp_path
):
    config = make_tiny_config("rf_detr_nano")
    arguments = {"data": shapes, "work_dir": tmp_path / "run", "size": 64}
    options = {"model.train_cfg.freeze_backbone": True, "default_hooks.report": None}
    train(config, **arguments, epochs=1, options=options)
    first_state = load_state_dict(tmp_path / "run/epoch_1.pth")
    if resumes_with_config:
        run = train(config, **arguments, epochs=2, resume=True)
    else:
        run = train(work_dir=tmp_path / "run", epochs=2, resume=True)

    (resolved_path,) = (tmp_path / "run").glob("*.py")
    resolved = load_config(resolved_path)
    assert get_settings(resolved) == (1, 4e-4, ["LinearLR", "CosineAnnealingLR"])
    assert get_augmentation(resolved) == [FLIP, *get_preprocessing(resolved)]
    second_state = load_state_dict(tmp_path / "run/epoch_2.pth")
    changed = [key for key in first_state if not torch.equal(first_state[key], second_state[key])]
    assert {key.split(".")[0] for key in changed} == {"neck", "transformer", "bbox_head"}

    detector = load_detector(weights=run.weights)
    assert all(parameter.requires_grad for parameter in detector.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "mask_dino_r50_panoptic",
        "deim_dfine_s",
        pytest.param("mask_rcnn_dpt_tiny", marks=pytest.mark.exhaustive),
    ],
)
def test_masks_segments_and_mosaic_recipes_train_with_flips_only(name, shapes, tmp_path):
    options = {"default_hooks.report": None, "default_hooks.logger.interval": 1}
    train(make_tiny_config(name), shapes, work_dir=tmp_path, epochs=1, size=96, options=options)
    (resolved_path,) = tmp_path.glob("*.py")
    resolved = load_config(resolved_path)
    assert get_augmentation(resolved) == [FLIP, *get_preprocessing(resolved)]
    losses = read_logged_values(tmp_path)
    assert len(losses) == 4
    assert all(map(math.isfinite, losses))
