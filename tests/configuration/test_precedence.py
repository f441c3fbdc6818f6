"""Every entry point prefers the user's value to the checkpoint's, and that to the built-in one."""

import ast
import itertools

import pytest
import torch
from mmdet.apis import init_detector
from mmdet.registry import DATASETS

from detr_plugins import load_detector
from detr_plugins.checkpoints import serialization
from detr_plugins.configuration import accessors
from detr_plugins.configuration.configs import (
    get_built_in_config,
    list_built_in_configs,
    load_config,
)
from detr_plugins.configuration.datasets import get_pipelines
from detr_plugins.errors import InputError
from detr_plugins.jobs.request import Request
from detr_plugins.jobs.resolve import resolve_test_job
from tools.toys import make_tiny_config

from ..support.models import build_model
from ..support.runs import CLASSES, ROOT, make_child_config, resolve_training

# For each key: the built-in value, the checkpoint's and the user's.
VALUES = {
    "model.data_preprocessor.mean": ([123.675, 116.28, 103.53], [1.0, 2, 3], [4.0, 5, 6]),
    "model.transformer.positions.temperature": (None, 30, 40),
    "model.test_cfg.max_per_img": (300, 7, 8),
    "test_pipeline.2.scale": ((1333, 800), (96, 64), (1333, 1000)),
}


def get_config_values(config):
    *model_keys, _ = VALUES
    return [
        *(accessors.get_value(config, key) for key in model_keys),
        accessors.get_preprocessing(config)[0]["scale"],
    ]


def get_model_values(model):
    mean = model.data_preprocessor.mean.flatten().tolist()
    settings = model.transformer.positions.temperature, model.test_cfg["max_per_img"]
    return [mean, *settings, accessors.get_preprocessing(model.cfg)[0]["scale"]]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    config = make_tiny_config("dino_r50")
    path = tmp_path_factory.mktemp("weights") / "w.pth"
    config.merge_from_dict({key: values[1] for key, values in VALUES.items()})
    meta = {
        "detr_plugins": serialization.serialize_metadata(config),
        "dataset_meta": {"classes": CLASSES},
    }
    serialization.save_checkpoint(
        {"meta": meta, "state_dict": build_model(config).state_dict()}, path
    )
    return str(path)


@pytest.mark.parametrize("has_based_on", [True, False])
@pytest.mark.parametrize("override", ["none", "file", "option", "option_equal_to_default"])
def test_every_entry_point_has_the_same_precedence(
    override, has_based_on, weights, shapes, tmp_path
):
    config = make_tiny_config("dino_r50")
    if not has_based_on:
        config.pop("based_on")
    value_index = {"none": 1, "option_equal_to_default": 0}.get(override, 2)
    expected_values = {key: values[value_index] or 20 for key, values in VALUES.items()}
    if override != "none":
        config.merge_from_dict(expected_values)
    if override == "file":
        config.dump(tmp_path / "my.py")
        config = load_config(tmp_path / "my.py")
    config.merge_from_dict({"data_root": str(shapes), "load_from": weights, "work_dir": tmp_path})

    expected = list(expected_values.values())
    assert get_config_values(resolve_test_job(Request.from_config(config)).config) == expected
    assert (
        get_config_values(resolve_training(config).config)[:2] == expected[:2]
    )  # The data decides the others.
    for model in (load_detector(config, weights), init_detector(config, weights, device="cpu")):
        mean, *other_values = get_model_values(model)
        assert mean == pytest.approx(expected[0])
        assert other_values == expected[1:]


def test_preprocessing_that_the_checkpoints_run_replaced_is_no_override(weights, tmp_path):
    config = make_tiny_config("dino_r50")
    checkpoint = torch.load(weights, weights_only=True)
    get_pipelines(config, "test")[0][2].scale = (640, 480)
    preprocessing = accessors.get_preprocessing(config)
    cases = (preprocessing, 96), (str(preprocessing), 96), ([], 640)  # Release 0.2.0 stored text.
    for replaced_preprocessing, expected_long_edge in cases:
        checkpoint["meta"]["detr_plugins"]["replaced_preparation"] = replaced_preprocessing
        serialization.save_checkpoint(checkpoint, tmp_path / "w.pth")
        transforms = accessors.get_preprocessing(load_detector(config, tmp_path / "w.pth").cfg)
        assert accessors.get_long_edge(transforms) == expected_long_edge


@pytest.mark.slow
def test_pipelines_in_a_child_config_take_effect_under_any_runner(shapes, tmp_path):
    transforms = (
        "dict(type='LoadImageFromFile'), dict(type='Resize', scale=(40, {}), keep_ratio=False)"
    )
    text = (
        f"train_pipeline = [{transforms.format(10)}]\ntest_pipeline = [{transforms.format(20)}]\n"
    )
    config = make_child_config("detr_r50", tmp_path, f"{text}data_root = {str(shapes)!r}")
    for split, height in (("train", 10), ("val", 20), ("test", 20)):
        assert DATASETS.build(config[f"{split}_dataloader"].dataset)[0]["img_shape"] == (height, 40)
    config.merge_from_dict({"train_pipeline.1.scale": (5, 5)})
    assert get_pipelines(config, "train")[0][1].scale == (5, 5)


def test_override_of_an_unused_variable_adds_a_note(shapes, tmp_path):
    config = make_tiny_config("detr_r50")
    del get_pipelines(config, "train")[0][2]
    options = {"data_root": str(shapes), "work_dir": tmp_path, "train_pipeline.2.prob": 0.1}
    config.merge_from_dict(options)
    assert resolve_training(config).notes[0].startswith("train_pipeline is a variable")


def test_built_in_configs_declare_based_on_and_pipeline_variables():
    for name in list_built_in_configs():
        config = get_built_in_config(name)
        assert config.based_on == name
        assert config.train_pipeline in get_pipelines(config, "train"), name
        assert get_pipelines(config, "val", "test") == [config.test_pipeline] * 2, name
        assert all(
            transform in accessors.get_transforms(config, "train")
            for transform in config.fine_tuning.replaces
        ), name


def test_unknown_based_on_is_rejected(tmp_path):
    with pytest.raises(InputError, match="No config at detr_r51"):
        make_child_config("detr_r50", tmp_path, "based_on = 'detr_r51'")


def test_no_code_searches_the_text_of_a_config():
    """The packages that read configs contain no `x in str(y)`, and no regex on `str(y)`."""
    packages = (
        "configuration",
        "jobs",
        "training",
        "checkpoints",
        "families",
        "detectors",
        "runtimes",
    )
    files = itertools.chain(*((ROOT / "detr_plugins" / name).glob("*.py") for name in packages))
    searched_expressions = []
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            searched_expressions.append(ast.unparse(node.comparators[0]))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("re."):
            searched_expressions += map(ast.unparse, node.args)
    assert {text for text in searched_expressions if text.startswith(("str(", "repr("))} == {
        "str(error)"
    }
