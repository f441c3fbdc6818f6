"""Resolving a job that trains in tiles, and the note that advises it."""

import numpy as np
import pytest

from detr_plugins.configuration import accessors
from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.jobs.tiling import estimate_max_objects_per_tile
from tools.shapes import write_shapes_dataset
from tools.toys import make_tiny_config

from ..support.runs import resolve_training


@pytest.fixture(scope="module")
def large_shapes(tmp_path_factory):
    """Shapes of about 100 pixels, in images of 384×576."""
    directory = tmp_path_factory.mktemp("large_shapes")
    return write_shapes_dataset(directory, 3, 1, [(384, 576)], max_objects=12)


@pytest.fixture
def resolve(large_shapes, tmp_path):
    def resolve_job(name="detr_r50", **options):
        config = make_tiny_config(name)
        config.merge_from_dict({"data_root": str(large_shapes), **options})
        config.work_dir = str(tmp_path)
        return resolve_training(config)

    return resolve_job


@pytest.mark.parametrize("fine_tune", [False, True])
@pytest.mark.parametrize("name", ["detr_r50", "dfine_n", "rf_detr_nano"])
def test_tiles_keep_their_resolution_and_set_the_epoch(name, fine_tune, resolve):
    job = resolve(name, recipe={"tile": 192, "fine_tune": fine_tune})
    assert job.metadata.tile == job.config.val_cfg.tile == job.config.test_cfg.tile == 192
    assert tuple(accessors.get_test_resize(job.config)["scale"]) == (192, 192)
    assert any("An epoch has 18 crops of 3 images." in note for note in job.notes)
    assert not job.config.validation_loss


def test_size_resizes_each_tile(resolve):
    job = resolve(recipe={"tile": 192, "size": 96, "fine_tune": True})
    assert job.metadata.tile == 192
    assert tuple(accessors.get_test_resize(job.config)["scale"]) == (96, 96)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("detr_r50", {"recipe.tile": 8}, "from 32"),
        ("detr_r50", {"recipe.tile": -64}, "from 32"),
        ("detr_r50", {"validation_loss": True}, "validation_loss=True is not supported"),
        ("detr_r50", {"train_dataloader.sampler.type": "ClassAwareSampler"}, "ClassAwareSampler"),
        ("detr_r50", {"val_cfg.type": "TeacherStudentValLoop"}, "TeacherStudentValLoop"),
        ("mask_dino_r50_panoptic", {}, "a panoptic model"),
    ],
)
def test_unsupported_combinations_are_rejected(name, options, message, resolve):
    with pytest.raises(InputError, match=message):
        resolve(name, **{"recipe.tile": 64, **options})


@pytest.mark.parametrize(
    ("name", "recipe", "is_advised"),
    [
        ("detr_r50", {"size": 192}, True),
        ("dfine_n", {"size": 64}, True),
        ("deformable_detr_r50", {"size": 192}, False),  # Its stride is finer than DETR's.
        ("detr_r50", {"size": 512}, False),
        ("detr_r50", {"size": 128, "tile": 0}, False),
    ],
)
def test_plan_names_tile_if_resizing_makes_objects_too_small(name, recipe, is_advised, resolve):
    notes = resolve(name, recipe=recipe).notes
    assert any(f"give --tile {recipe['size']}," in note for note in notes) == is_advised


@pytest.mark.parametrize("tile", [64, 150, 300, 1000])
def test_object_count_is_between_those_of_a_tile_and_of_a_larger_square(tile, large_shapes):
    annotations = DataFolder(large_shapes).source("train").load()

    def count_in_best_square(length):
        counts = []
        for index in range(len(annotations.images)):
            boxes = annotations.get_ground_truth(index).xyxy_boxes
            x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
            counts += [
                np.sum((left <= x) & (x < left + length) & (top <= y) & (y < top + length))
                for left in x
                for top in y
            ]
        return max(counts)

    estimate = estimate_max_objects_per_tile([annotations], tile)
    assert count_in_best_square(tile) <= estimate <= count_in_best_square(1.25 * tile)
