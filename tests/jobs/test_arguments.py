"""The arguments of `train` become a request, which can be validated without a run."""

import shutil
from pathlib import Path

import pytest

import detr_plugins
from detr_plugins.checkpoints import reading
from detr_plugins.configuration.override_tracking import get_overrides
from detr_plugins.errors import InputError
from detr_plugins.jobs.arguments import TrainingArguments
from detr_plugins.jobs.request import Recipe
from detr_plugins.jobs.resolve import resolve_training_job
from tools.toys import make_tiny_config

from ..support.runs import save_untrained_checkpoint, write_user_config


def resolve_arguments(*arguments, **keywords):
    return resolve_training_job(TrainingArguments(*arguments, **keywords).to_request())


def test_recipe_combines_the_file_the_arguments_and_the_options():
    config = make_tiny_config("detr_r50")
    config.recipe = {"epochs": 1, "size": 64, "patience": 5}
    options = {"recipe": {"size": 128}}
    request = TrainingArguments(config, epochs=2, size=96, options=options).to_request()
    assert request.recipe == Recipe(epochs=2, size=128, patience=5)
    assert "recipe" not in request.config


def test_overrides_move_from_the_config_to_the_job(shapes, tmp_path):
    config = make_tiny_config("detr_r50")
    config.merge_from_dict({"default_hooks.history": None})
    job = resolve_arguments(config, shapes, work_dir=tmp_path, batch_size=4)
    assert job.overrides.select("default_hooks", "train_dataloader") == {
        "default_hooks.history": None,
        "train_dataloader.batch_size": 4,
    }
    assert job.config.default_hooks.history is None  # The override outranks the default hook.
    assert get_overrides(job.config).values == {}
    assert get_overrides(config).values == {"default_hooks.history": None}


def test_validation_reads_the_data_and_writes_nothing(shapes, tmp_path):
    config = make_tiny_config("detr_r50")
    job = resolve_arguments(config, shapes, work_dir=tmp_path / "run", epochs=3)
    assert job.config.train_cfg.max_epochs == 3
    with pytest.raises(InputError, match="meant to be 'disc'"):
        resolve_arguments(config, shapes, work_dir=tmp_path / "run", options={"classes": ["disk"]})
    assert not (tmp_path / "run").exists()


@pytest.fixture
def loaded_files(monkeypatch):
    names = []
    load = reading.load_weights_only

    def record_load(path):
        names.append(Path(path).name)
        return load(path)

    monkeypatch.setattr(reading, "load_weights_only", record_load)
    return names


@pytest.mark.slow
def test_run_reads_each_checkpoint_once(shapes, tmp_path, loaded_files):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "val").rename(data / "test")
    (data / "annotations/instances_val.json").rename(data / "annotations/instances_test.json")
    options = {"default_hooks.report": None}
    weights = save_untrained_checkpoint("detr_r50", tmp_path)
    run = detr_plugins.train(
        None, data, weights, work_dir=tmp_path / "run", epochs=1, size=64, options=options
    )
    assert run.test
    assert loaded_files == ["detr_r50.pth", "best.pth"]


def test_resuming_from_weights_without_an_optimizer_reads_them_once(shapes, tmp_path, loaded_files):
    options = {"resume": True, "load_from": str(save_untrained_checkpoint("detr_r50", tmp_path))}
    job = resolve_arguments(
        write_user_config(tmp_path, shapes), work_dir=tmp_path / "run", options=options
    )
    assert not job.resumes
    assert loaded_files == ["detr_r50.pth"]
