"""`--size` is the long side of the model's input, and the job's notes state it."""

import numpy as np
import pytest
from mmcv.transforms import Compose
from mmdet.registry import DATASETS

from detr_plugins.configuration import accessors
from detr_plugins.configuration.configs import (
    get_built_in_config,
    list_built_in_configs,
    load_config,
)
from detr_plugins.configuration.image_sizes import describe_size, replace_image_size
from detr_plugins.configuration.input_size import round_to_multiple
from detr_plugins.configuration.mmdet_configs import adapt_to_detection_job
from detr_plugins.jobs.request import Recipe, Request
from detr_plugins.jobs.resolve import resolve_training_job
from tools.shapes import write_shapes_dataset
from tools.toys import MMDET_CONFIGS, make_tiny_config, make_tiny_mmdet_config


def resize_image(config, height, width):
    """Return the height and width that the test pipeline gives an image."""
    sample = Compose(accessors.get_preprocessing(config))(
        {"img": np.zeros((height, width, 3), np.uint8)}
    )
    return sample["img"].shape[:2]


def resolve_job(name, data, work_dir, **recipe):
    config = (
        adapt_to_detection_job(make_tiny_mmdet_config(name))
        if name in MMDET_CONFIGS
        else make_tiny_config(name)
    )
    request = Request.from_config(config).with_recipe(Recipe(**recipe))
    options = {"data_root": str(data), "work_dir": str(work_dir)}
    return resolve_training_job(request.with_overrides(options))


@pytest.fixture(scope="module")
def vga_images(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("vga"), 2, 1, [(480, 640)])


@pytest.mark.parametrize(
    ("name", "expected_shape", "expected_note", "training_long_sides"),
    [
        ("detr_r50", (120, 160), "to a long side of 160 pixels", (96, 160)),
        ("dino", (120, 160), "to a long side of 160 pixels", (96, 160)),
        ("mask_dino_r50", (120, 160), "to a long side of 160 pixels", (154, 154)),
        ("retinanet_dpt_tiny_3x", (120, 160), "to a long side of 160 pixels", (128, 160)),
        ("deim_dfine_s", (160, 160), "to 160×160 pixels", (160, 160)),
        ("rf_detr_nano", (160, 160), "to 160×160 pixels", (227, 227)),  # Batches are then shrunk.
    ],
)
def test_size_without_weights(
    name, expected_shape, expected_note, training_long_sides, vga_images, tmp_path
):
    job = resolve_job(name, vga_images, tmp_path, size=160)
    assert f"Images are resized {expected_note}" in " ".join(job.notes)
    for split in ("val", "test"):
        dataset = DATASETS.build(job.config[f"{split}_dataloader"].dataset)
        assert dataset[0]["inputs"].shape[1:] == expected_shape
    np.random.seed(0)
    dataset = DATASETS.build(job.config.train_dataloader.dataset)
    long_sides = [max(dataset[index % 2]["inputs"].shape[1:]) for index in range(40)]
    assert (min(long_sides), max(long_sides)) == pytest.approx(training_long_sides, abs=8)


def test_every_pipeline_resizes_every_aspect_ratio_to_the_long_side():
    generator = np.random.default_rng(0)
    names = {
        repr(accessors.get_preprocessing(get_built_in_config(name))): name
        for name in list_built_in_configs()
    }
    for name in [*names.values(), f"mmdet::{MMDET_CONFIGS['detr']}"]:
        config = load_config(name)
        for size in generator.integers(64, 400, 3).tolist():  # Each replaces the previous size.
            size = round_to_multiple(size, accessors.get_pad_size_divisor(config))
            config = replace_image_size(config, size)
            assert str(size) in describe_size(config)
            for height, width in generator.integers(100, 300, (4, 2)).tolist():
                long_side = max(resize_image(config, height, width))
                assert size - 2 <= long_side <= size, name  # The short side is rounded first.


def test_fine_tuning_resizes_the_squarest_image_to_the_long_side(tmp_path):
    data = write_shapes_dataset(tmp_path / "data", 3, 1, [(64, 128), (64, 128), (96, 96)])
    config = resolve_job("detr_r50", data, tmp_path / "run", size=160, fine_tune=True).config
    assert resize_image(config, 64, 128) == (80, 160)
    assert resize_image(config, 96, 96) == (160, 160)


def test_notes_give_both_limits_of_the_default_size(vga_images, tmp_path):
    job = resolve_job("detr_r50", vga_images, tmp_path)
    assert "resized to fit in 1333×800 pixels" in " ".join(job.notes)
    assert resize_image(job.config, 480, 640) == (800, 1066)
