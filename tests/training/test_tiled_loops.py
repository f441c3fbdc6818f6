"""A run in tiles, and the later commands that take its tile size from the checkpoint."""

import json
import shutil

import pytest

import detr_plugins
from detr_plugins import Predictor
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration import accessors
from detr_plugins.jobs.arguments import TrainingArguments
from detr_plugins.jobs.resolve import resolve_training_job
from tools.shapes import write_shapes_dataset

from ..support.runs import build_job, build_mim_job, make_run_config, read_logged_values

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Images of one tile, of less than one, and of several."""
    sizes = [(64, 64), (56, 60), (64, 192), (96, 128)]
    return write_shapes_dataset(tmp_path_factory.mktemp("tiles"), 4, 8, sizes, max_objects=8)


@pytest.fixture(scope="module")
def tiled_run(trained_model, data, tmp_path_factory):
    options = {"default_hooks.report": None, "default_hooks.logger.interval": 1}
    return detr_plugins.train(
        data=data,
        weights=trained_model[0],
        work_dir=tmp_path_factory.mktemp("tiled_run"),
        tile=64,
        epochs=1,
        lr=1e-6,
        precision="fp32",
        seed=0,
        options=options,
    )


def get_resolved_config_path(work_dir):
    (path,) = work_dir.glob("*.py")
    return path


def test_validation_equals_evaluate_and_the_test_job(tiled_run, data, tmp_path):
    assert len(read_logged_values(tiled_run.folder)) == (1 + 1 + 3 + 3) // 2
    config_path = get_resolved_config_path(tiled_run.folder)
    scores = {}
    for tile in (None, 0):
        metrics = detr_plugins.evaluate(tiled_run.weights, data, tile=tile, precision="fp32")
        options = {"load_from": str(tiled_run.weights), "recipe.tile": tile}
        test_metrics = build_mim_job(config_path, tmp_path, **options).test()
        assert test_metrics["coco/bbox_mAP"] == pytest.approx(metrics["AP"], abs=1e-6)
        scores[metrics["tile"]] = metrics["AP"]
    assert tiled_run.validation["coco/bbox_mAP"] == pytest.approx(scores[64], abs=1e-6)
    assert scores[64] > scores[None] > 0


def test_evaluate_command_takes_tile_and_size(trained_model, data, tmp_path, run_command):
    def evaluate(*options):
        arguments = ["--weights", trained_model[0], "--data", data, "--out", tmp_path, "--json"]
        return json.loads(run_command("evaluate", *arguments, *options))

    tiled = evaluate("--tile", 64)
    shrunk = evaluate("--tile", 64, "--size", 32)
    assert (tiled["tile"], tiled["size"], shrunk["size"]) == (64, None, 32)
    assert tiled["AP"] > shrunk["AP"]


def test_predictor_uses_the_stored_tile_unless_it_is_overridden(tiled_run):
    predictor = Predictor(tiled_run.weights)
    tiles = [predictor.resolve_options(tile=tile).tile for tile in (None, 0, 96)]
    assert tiles == [64, None, 96]
    assert Predictor(tiled_run.weights, tile=0).resolve_options().tile is None


def test_explain_shows_the_tile_of_the_best_detection(tiled_run, data):
    explanation = detr_plugins.explain(tiled_run.weights, data / "val/00002.png")
    assert explanation.result.draw().size == (64, 64)
    assert explanation.result.names[0] in Predictor(tiled_run.weights)(data / "val/00002.png").names


@pytest.mark.parametrize(
    ("tile", "expected_tile", "expected_size"), [(None, 64, 64), (96, 96, 96), (0, None, 256)]
)
def test_fine_tuning_inherits_the_tile(tile, expected_tile, expected_size, tiled_run, data):
    arguments = TrainingArguments(data=data, weights=tiled_run.weights, tile=tile)
    job = resolve_training_job(arguments.to_request())
    assert job.metadata.tile == job.config.val_cfg.get("tile") == expected_tile
    assert accessors.get_long_edge(accessors.get_preprocessing(job.config)) >= expected_size
    if expected_tile:
        assert accessors.get_test_resize(job.config)["scale"] == (expected_size, expected_size)


def test_resuming_keeps_the_tile_and_rejects_another(tiled_run, tmp_path, run_command):
    work_dir = shutil.copytree(tiled_run.folder, tmp_path / "run")
    for tile in (0, 96):
        error = run_command("train", "--resume", "--work-dir", work_dir, "--tile", tile, status=2)
        assert "on tiles of 64 pixels cannot resume on" in error
    detr_plugins.train(work_dir=work_dir, resume=True, epochs=2)
    assert len(read_logged_values(work_dir)) == 8
    assert read_checkpoint(work_dir / "epoch_2.pth").metadata.tile == 64


def test_resolved_config_trains_on_whole_images_with_tile_0(tiled_run, tmp_path):
    config_path = get_resolved_config_path(tiled_run.folder)
    arguments = TrainingArguments(config_path, work_dir=tmp_path, options={"recipe.tile": 0})
    job = resolve_training_job(arguments.to_request())
    assert job.metadata.tile is None
    assert "Tile" not in str([job.config.train_dataloader, job.config.val_cfg, job.config.test_cfg])


def test_mask_model_trains_and_validates_in_tiles_under_mim(data, tmp_path):
    options = {
        "recipe.tile": 96,
        "train_dataloader.num_workers": 1,
        "val_dataloader.dataset.indices": 3,
    }
    build_job(make_run_config("rf_detr_seg_nano", data, tmp_path, **options)).train()
    assert len(read_logged_values(tmp_path, "coco/segm_mAP")) == 1
    assert read_checkpoint(tmp_path / "epoch_1.pth").metadata.tile == 96
