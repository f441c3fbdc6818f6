"""The settings that fine-tuning chooses from the data."""

import pytest
import torch
from mmdet.registry import MODELS
from torch import nn

import detr_plugins
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration.accessors import get_long_edge, get_preprocessing
from detr_plugins.configuration.configs import load_config
from detr_plugins.configuration.datasets import get_pipelines
from detr_plugins.configuration.mmdet_configs import adapt_to_detection_job
from detr_plugins.errors import InputError
from detr_plugins.jobs.model_probes import measure_finest_stride
from detr_plugins.jobs.request import Request
from detr_plugins.jobs.resolve import resolve_training_job
from tools.shapes import write_shapes_dataset
from tools.toys import make_tiny_config, make_tiny_mmdet_config

from ..support.models import build_model
from ..support.runs import (
    ROOT,
    build_job,
    build_runner,
    copy_dataset,
    make_child_config,
    make_run_config,
    read_logged_values,
    save_untrained_checkpoint,
)


def resolve_fine_tuning_job(source, data, directory, **options):
    config = make_tiny_config(source) if isinstance(source, str) else source
    overrides = {
        "data_root": str(data),
        "work_dir": str(directory / "run"),
        "recipe.fine_tune": True,
    }
    return resolve_training_job(Request.from_config(config).with_overrides(overrides | options))


def resolve_fine_tuning_config(*arguments, **options):
    return resolve_fine_tuning_job(*arguments, **options).config


@pytest.mark.slow
def test_lr_warms_up_then_decays_at_every_step(shapes, tmp_path):
    weights = save_untrained_checkpoint("detr_r50", tmp_path)
    options = {"recipe.fine_tune": True, "load_from": str(weights)}
    model = build_job(make_run_config("detr_r50", shapes, tmp_path / "run", 4, **options)).train()
    learning_rates = read_logged_values(tmp_path / "run", "lr")
    peak_index = learning_rates.index(max(learning_rates))
    assert peak_index > 0
    assert learning_rates[peak_index:] == sorted(set(learning_rates[peak_index:]), reverse=True)
    assert max(learning_rates) == pytest.approx(1e-4, rel=0.01)  # The base `lr`, not the head's.
    assert learning_rates[-1] < 0.25 * max(learning_rates)
    assert not any(module.p for module in model.modules() if isinstance(module, torch.nn.Dropout))


@pytest.mark.parametrize("patience", [1, 5])
def test_validation_count_exceeds_twice_the_patience(patience, shapes, tmp_path):
    config = resolve_fine_tuning_config(
        "deformable_detr_r50", shapes, tmp_path, **{"recipe.patience": patience}
    )
    assert config.train_cfg.max_epochs // config.train_cfg.val_interval > 2 * patience
    assert config.optim_wrapper.paramwise_cfg.custom_keys.sampling_offsets.lr_mult == 0.1


def test_overrides_take_precedence_over_chosen_settings(shapes, tmp_path):
    options = {
        "train_cfg.max_epochs": 7,
        "optim_wrapper.optimizer.lr": 3e-5,
        "train_dataloader.batch_size": 3,
        "recipe.size": 200,
    }
    config = resolve_fine_tuning_config("detr_r50", shapes, tmp_path, **options)
    assert (config.train_cfg.max_epochs, config.param_scheduler[1].end) == (7, 7)
    assert (config.optim_wrapper.optimizer.lr, config.train_dataloader.batch_size) == (3e-5, 3)
    assert get_long_edge(get_preprocessing(config)) == 200


@pytest.mark.slow
def test_child_config_values_are_kept_and_resolved_config_values_are_replaced(shapes, tmp_path):
    text = """
train_cfg = dict(max_epochs=7)
train_dataloader = dict(batch_size=3)
param_scheduler = [dict(type="MultiStepLR", milestones=[5])]
model = dict(transformer=dict(dropout=0.2))
_groups = dict(custom_keys=dict(backbone=dict(lr_mult=0.7)))
optim_wrapper = dict(optimizer=dict(lr=3e-5), paramwise_cfg=_groups)
"""

    def get_settings(config):
        return (
            config.train_cfg.max_epochs,
            config.param_scheduler[-1].get("milestones"),
            config.train_dataloader.batch_size,
            config.model.transformer.dropout,
            config.optim_wrapper.optimizer.lr,
            config.optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult,
        )

    child = make_child_config("detr_r50", tmp_path, text)
    resolved = resolve_fine_tuning_config(child, shapes, tmp_path)
    assert get_settings(resolved) == (7, [5], 3, 0.2, 3e-5, 0.7)
    assert get_settings(
        resolve_fine_tuning_config(child, shapes, tmp_path, **{"recipe.epochs": 14})
    )[:2] == (14, [10])
    resolved.dump(tmp_path / "resolved.py")
    second_config = resolve_fine_tuning_config(
        load_config(tmp_path / "resolved.py"), shapes, tmp_path, **{"recipe.short_run": False}
    )
    assert get_settings(second_config) == (30, None, 2, 0.0, 1e-4, 0.3)


def test_config_declares_fine_tuning_settings(shapes, tmp_path):
    def get_settings(name, **options):
        config = resolve_fine_tuning_config(name, shapes, tmp_path, **options)
        has_warm_up = len(config.param_scheduler) == 2
        return config.optim_wrapper.optimizer.lr, config.train_dataloader.batch_size, has_warm_up

    long_run = {"recipe.epochs": 10_000}
    assert get_settings("detr_r50", fine_tuning_batch=4) == (2e-4, 4, True)
    assert get_settings("detr_r50", fine_tuning_batch=4, **long_run) == (1e-4, 4, True)
    assert get_settings("detr_r50", fine_tuning={"lr": 2e-5, "warm_up": False}) == (2e-5, 2, False)
    assert get_settings("dfine_s", **long_run) == (2e-4 * 8 / 32, 8, False)
    with pytest.raises(InputError, match="meant to be 'warm_up'"):
        get_settings("detr_r50", fine_tuning={"warmup": False})


@pytest.mark.parametrize("name", ["detr_r50", "mask_dino_r50", "stock"])
def test_only_built_in_resizing_is_replaced(name, shapes, tmp_path):
    config = (
        adapt_to_detection_job(make_tiny_mmdet_config("deformable"))
        if name == "stock"
        else make_tiny_config(name)
    )
    user_transforms = [
        {"type": "CachedMosaic", "img_scale": (1333, 800)},
        {"type": "Pad", "size": (1333, 1333)},
    ]
    (train_pipeline,) = get_pipelines(config, "train")
    train_pipeline[-1:-1] = user_transforms
    for pipeline in get_pipelines(config, "val", "test"):
        next(transform for transform in pipeline if "scale" in transform).scale = (1333, 1000)
    resolved = resolve_fine_tuning_config(config, shapes, tmp_path)
    *_, resizing, mosaic, pad, _ = get_pipelines(resolved, "train")[0]
    assert [mosaic, pad] == user_transforms
    assert resizing.transforms[0][0].scales[-1] == (1333, 992)  # The images' aspect ratio.
    assert get_preprocessing(resolved)[0]["scale"] == (1333, 1000)


class WindowedBackbone(nn.Conv2d):
    """Accepts only sides that are multiples of its window size."""

    strides = (14,)
    size_multiple = 56

    def __init__(self):
        super().__init__(3, 64, 14, 14)

    def forward(self, images):
        assert images.shape[2] % 56 == images.shape[3] % 56 == 0
        return (super().forward(images),)


@pytest.mark.slow
def test_image_sizes_are_multiples_of_backbone_size_multiple(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "WindowedBackbone", WindowedBackbone)
    config = make_tiny_config("detr_r50")
    config.model.backbone = {"type": "WindowedBackbone"}
    with pytest.raises(InputError, match="pad_size_divisor must be a multiple of 56"):
        build_model(config)
    config.model.data_preprocessor.pad_size_divisor = 56
    config.train_dataloader.collate_fn = {"type": "resizing_collate"}
    assert measure_finest_stride(config) == 14
    assert get_preprocessing(resolve_fine_tuning_config(config, shapes, tmp_path))[0]["scale"] == (
        280,
        168,
    )

    options = {"recipe.size": 100, "recipe.epochs": 1, "default_hooks.report": None}
    job = resolve_fine_tuning_job(config, shapes, tmp_path, **options)
    assert "The size is rounded to 112, a multiple of 56." in job.notes
    runner = build_runner(job.config)
    sides = {side for batch in runner.train_dataloader for side in batch["inputs"][0].shape[1:]}
    assert sides <= {56, 112, 168}
    runner.train()


def rename_first_class(content):
    content["categories"][0]["name"] = "box"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deformable_detr_r50_two_stage", "dfine_s"])
def test_fine_tuning_needs_only_weights_and_data(
    name, trained_model, tmp_path, run_command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    weights = ROOT / "tests/released/0.2.0/best.pth"  # It has no `based_on`.
    if name == "dfine_s":
        weights = save_untrained_checkpoint(name, tmp_path)
    partly_renamed_data = copy_dataset(
        trained_model[1], tmp_path / "half", rename_first_class, "train"
    )
    data = copy_dataset(partly_renamed_data, tmp_path / "renamed", rename_first_class)
    options = "--epochs", 1, "--cfg-options", "default_hooks.report=None"
    extra_data = write_shapes_dataset(tmp_path / "more", 3, 1, [(64, 80)])
    for file in extra_data.glob("annotations/instances_*.json"):
        file.write_text(file.read_text().replace('"square"', '"box"'))
    printed = run_command(
        "train", "--weights", weights, "--data", data, "--data", extra_data, *options
    )
    assert "train: 13 images" in printed

    initial_checkpoint = read_checkpoint(weights)
    assert f"The recipe is that of {name}." in printed
    assert "kept: triangle, disc; new: box; lost: square." in printed
    best_checkpoint = read_checkpoint(next(tmp_path.glob("work_dirs/*/best.pth")))
    assert best_checkpoint.metadata.based_on == name
    assert get_long_edge(best_checkpoint.settings.preprocessing) == get_long_edge(
        initial_checkpoint.settings.preprocessing
    )
    assert best_checkpoint.state_dict.keys() == initial_checkpoint.state_dict.keys()
    for name, ap in detr_plugins.evaluate(best_checkpoint.path, [data, extra_data])[
        "AP_by_class"
    ].items():
        assert f"{name} {ap:.3f}" in printed.partition("AP by class")[2]


def test_checkpoint_based_on_cannot_execute_a_config_file(trained_model, tmp_path):
    (tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    content = torch.load(trained_model[0], weights_only=True)
    content["meta"]["detr_plugins"]["based_on"] = str(tmp_path / "payload")
    torch.save(content, tmp_path / "w.pth")
    with pytest.raises(InputError, match="missing"):
        detr_plugins.train(weights=tmp_path / "w.pth", data=tmp_path / "missing")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="Give a config, weights, or both"):
        detr_plugins.train()


@pytest.mark.parametrize(
    ("name", "stride"),
    [
        ("detr_r50", 32),
        ("detr_r50_dc5", 16),
        ("detr_r50_panoptic", 32),
        ("detr_dpt_small", 32),
        ("dino_r50", 12),
    ],
)
def test_finest_stride_is_measured(name, stride):
    assert measure_finest_stride(make_tiny_config(name)) == stride


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    [
        {"type": "RepeatDataset", "times": 2},
        {"type": "ClassBalancedDataset", "oversample_thr": 0.9},
        {"type": "MultiImageMixDataset"},
    ],
    ids=lambda wrapper: wrapper["type"],
)
def test_wrapped_datasets_train_and_keep_user_transforms(wrapper, shapes, tmp_path):
    config = make_tiny_config("detr_r50")
    dataset = config.train_dataloader.dataset
    dataset.pipeline.insert(2, {"type": "PhotoMetricDistortion"})
    if wrapper["type"] == "MultiImageMixDataset":
        wrapper = {
            **wrapper,
            "pipeline": [{"type": "Mosaic", "img_scale": (64, 64)}, *dataset.pipeline[2:]],
        }
        dataset.pipeline = dataset.pipeline[:2]
    config.train_dataloader.dataset = {**wrapper, "dataset": dataset}
    resolved = resolve_fine_tuning_config(
        config,
        shapes,
        tmp_path,
        **{"recipe.epochs": 1, "recipe.size": 64, "default_hooks.report": None},
    )
    transform_types = [
        transform["type"]
        for pipeline in get_pipelines(resolved, "train")
        for transform in pipeline
        if transform["type"] != "Mosaic"
    ]
    assert transform_types == [
        "LoadImageFromFile",
        "LoadAnnotations",
        "PhotoMetricDistortion",
        "RandomFlip",
        "RandomChoice",
        "PackDetInputs",
    ]
    assert "1333" not in str(get_pipelines(resolved, "train"))
    build_job(resolved).train()
    assert len(read_logged_values(tmp_path / "run", "coco/bbox_mAP")) == 1
