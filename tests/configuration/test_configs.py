"""`new-config` writes a file that works wherever the package is installed."""

import sys

import pytest
from mmdet.apis import init_detector
from mmengine import Config

from detr_plugins.configuration.configs import get_built_in_config, write_child_config
from detr_plugins.errors import InputError

from ..support.runs import (
    CLASSES,
    make_child_config,
    make_run_config,
    run_process,
    save_untrained_checkpoint,
)


def write_small_config(directory):
    """Write a new config, and add the settings that shrink its model and images."""
    config = make_run_config("detr_r50", "", directory)
    lines = [f"{key} = {config.to_dict()[key]!r}" for key in ("model", "default_hooks")]
    make_child_config(
        "detr_r50", directory, "\n".join([*lines, "recipe = dict(size=64, epochs=1)"])
    )
    return directory / "child.py"


@pytest.mark.parametrize("name", ["dino_r50", "rf_detr_seg_nano", "retinanet_dpt_tiny"])
def test_new_config_equals_its_base_and_holds_no_path(name, tmp_path):
    write_child_config(name, tmp_path / "my.py")
    assert "/" not in (tmp_path / "my.py").read_text()
    assert Config.fromfile(tmp_path / "my.py").to_dict() == get_built_in_config(name).to_dict()


def test_base_is_found_in_the_current_installation(tmp_path, monkeypatch):
    write_child_config("detr_r50", tmp_path / "my.py")
    other_configs = tmp_path / "other"
    other_configs.mkdir()
    (other_configs / "detr_r50.py").write_text("installation = 'other'")
    monkeypatch.setattr("detr_plugins.configuration.configs.CONFIG_DIRECTORY", other_configs)
    assert Config.fromfile(tmp_path / "my.py").installation == "other"


def test_misspelled_base_is_rejected(tmp_path):
    (tmp_path / "my.py").write_text("_base_ = 'detr_plugins::dino_r51.py'")
    with pytest.raises(InputError, match=r"meant to be 'detr_plugins::dino_r50\.py'"):
        Config.fromfile(tmp_path / "my.py")


def test_init_detector_takes_a_new_config(tmp_path):
    weights = save_untrained_checkpoint("detr_r50", tmp_path)
    model = init_detector(str(write_small_config(tmp_path)), str(weights), device="cpu")
    assert model.bbox_head.num_classes == len(CLASSES)


@pytest.mark.slow
def test_new_config_loads_before_the_package_is_imported(tmp_path):
    """`mim train` and `mim test` load a config in this way."""
    write_child_config("dino_r50", tmp_path / "my.py")
    script = "from mmengine import Config; print(Config.fromfile('my.py').model.transformer)"
    assert "'num_queries': 900" in run_process(sys.executable, "-c", script, cwd=tmp_path).stdout
