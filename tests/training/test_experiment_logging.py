"""Runs that log to TensorBoard and MLflow, read back with those libraries from local stores."""

import io
import os
import re
import shutil
import sys
from types import SimpleNamespace

import PIL.Image
import pytest

import detr_plugins
from detr_plugins.checkpoints import serialization
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.errors import InputError
from detr_plugins.visualization.loggers import MLflowLogger, disable_mlflow_telemetry
from tools.shapes import write_split

from ..support.dependencies import require_library
from ..support.runs import ROOT, read_logged_values, save_untrained_checkpoint, write_user_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mlflow():
    disable_mlflow_telemetry()
    return require_library("mlflow")


@pytest.fixture(scope="module")
def resumed_run(mlflow, shapes, tmp_path_factory):
    """A run of 2 steps an epoch, interrupted before its second checkpoint and resumed to epoch 3."""
    require_library("tensorboard")
    directory = tmp_path_factory.mktemp("logged run")
    data = shutil.copytree(shapes, directory / "data")
    write_split(data, "test", 2, [(64, 64)], seed=2, max_objects=4)
    config = write_user_config(directory, data)
    weights = save_untrained_checkpoint("detr_r50", directory)
    work_dir = directory / "run 100%"
    save_checkpoint = serialization.save_checkpoint

    def save_until_interrupted(content, path):
        if content["meta"]["epoch"] == 2:
            raise KeyboardInterrupt
        save_checkpoint(content, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.chdir(data / "val")
        with patch.context() as interruption, pytest.raises(KeyboardInterrupt):
            interruption.setattr(serialization, "save_checkpoint", save_until_interrupted)
            detr_plugins.train(
                config,
                weights=weights,
                work_dir=work_dir,
                epochs=2,
                size=64,
                batch_size=4,
                lr=3e-4,
                logger=["tensorboard", "mlflow"],
                options={"train_cfg.val_interval": 1},
            )
        from mlflow.utils.file_utils import path_to_local_sqlite_uri

        uri = path_to_local_sqlite_uri(work_dir / "mlflow/mlflow.db")
        client = mlflow.MlflowClient(uri)
        experiment_ids = [client.get_experiment_by_name("detr-plugins").experiment_id]
        (interrupted,) = client.search_runs(experiment_ids)
        result = detr_plugins.train(config, work_dir=work_dir, resume=True, epochs=3)
    assert sorted(os.listdir(data / "val")) == sorted(os.listdir(shapes / "val"))
    (finished,) = client.search_runs(experiment_ids)
    return SimpleNamespace(
        result=result, uri=uri, client=client, interrupted=interrupted, finished=finished
    )


def get_best_scores(result):
    """Return the expected validation values at the best epoch, by key."""
    assert result.ap_by_class
    class_scores = {f"val_class_AP/{name}": ap for name, ap in result.ap_by_class.items()}
    return {"val/coco/bbox_mAP": result.validation["coco/bbox_mAP"], **class_scores}


def test_tensorboard_has_one_curve_across_a_resume(resumed_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    result = resumed_run.result
    events = EventAccumulator(str(result.folder / "tensorboard"), {"images": 0}).Reload()

    def read_curve(key):
        return {event.step: event.value for event in events.Scalars(key)}

    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    logged_losses = read_logged_values(result.folder)
    expected_losses = logged_losses[:2] + logged_losses[-4:]
    assert list(read_curve("train/loss").values()) == pytest.approx(expected_losses)
    for key, value in get_best_scores(result).items():
        assert list(read_curve(key)) == [0, 2, 4, 6]
        assert read_curve(key)[2 * result.best_epoch] == pytest.approx(value)
    assert read_curve("test/coco/bbox_mAP") == {6: pytest.approx(result.test["coco/bbox_mAP"])}
    images = events.Images("detections")
    assert [image.step for image in images] == [0, 2, 4, 6]
    assert PIL.Image.open(io.BytesIO(images[0].encoded_image_string)).width > 1000
    (content,) = events.PluginTagToContent(metadata.PLUGIN_NAME).values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["batch_size"].number_value) == (3e-4, 4)


def test_mlflow_has_one_run_across_a_resume(resumed_run):
    result = resumed_run.result
    run = resumed_run.finished
    client = resumed_run.client
    assert run.info.run_id == resumed_run.interrupted.info.run_id
    assert (resumed_run.interrupted.info.status, run.info.status) == ("KILLED", "FINISHED")
    expected_params = {"lr": "0.0003", "epochs": "2", "seed": "0", "train_cfg.val_interval": "1"}
    assert expected_params.items() <= run.data.params.items()
    changes = {key: value for key, value in run.data.tags.items() if key.startswith("resumed.")}
    assert changes == {"resumed.epochs": "3"}
    for key, value in get_best_scores(result).items():
        points = client.get_metric_history(run.info.run_id, key)
        assert [point.step for point in points] == [0, 2, 4, 6]
        assert points[int(result.best_epoch)].value == pytest.approx(value)
    assert run.data.metrics["test/coco/bbox_mAP"] == result.test["coco/bbox_mAP"]
    artifacts = result.folder / "mlflow/artifacts" / run.info.run_id / "artifacts"
    assert len(list(artifacts.glob("images/detections*.png"))) == 4
    assert "max_epochs=3" in (artifacts / "config.py").read_text()


def test_mlflow_accepts_any_class_name_in_the_users_store(
    mlflow, resumed_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", resumed_run.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "detr-plugins")
    names = ["C++", "C##", "a/../b", "..", "/", "a//b", "dog (large)", "细胞", "x" * 300, "x" * 301]
    state = {"mlflow_run_id": "0" * 32}  # From another store.
    logger = MLflowLogger(tmp_path, 0, state)
    logger.add_scalars({f"AP/{name}": index for index, name in enumerate(names)})
    logger.finish_run("FINISHED")
    metrics = resumed_run.client.get_run(state["mlflow_run_id"]).data.metrics
    assert sorted(metrics.values()) == list(range(len(names)))
    assert metrics["AP/细胞"] == names.index("细胞")
    assert mlflow.active_run() is None
    assert list(tmp_path.iterdir()) == []


def test_mlflow_telemetry_is_off_by_default(mlflow, resumed_run, tmp_path, monkeypatch):
    from mlflow.telemetry import utils

    monkeypatch.setenv("MLFLOW_TRACKING_URI", resumed_run.uri)
    monkeypatch.setattr(utils, "_IS_IN_CI_ENV_OR_TESTING", False)
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    assert not utils.is_telemetry_disabled()  # No client exists, as it was disabled on import.
    MLflowLogger(tmp_path, 0, {}).add_scalars({"loss": 1.0})
    assert utils.is_telemetry_disabled()


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_missing_library_is_reported_before_the_data_is_read(
    name, tmp_path, run_command, monkeypatch
):
    monkeypatch.setitem(sys.modules, name, None)
    arguments = "--data", tmp_path / "absent", "--work-dir", tmp_path / "run", "--logger", name
    assert f"pip install {name}" in run_command("train", "detr_r50", *arguments, status=2)
    assert not (tmp_path / "run").exists()


def test_unknown_logger_is_rejected():
    with pytest.raises(InputError, match="logger='wandb' is not supported"):
        detr_plugins.train("detr_r50", logger="wandb")


def test_optuna_recipe_selects_the_trial_with_the_best_validation(
    trained_model, tmp_path, monkeypatch
):
    require_library("optuna")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    (recipe,) = (block for block in blocks if "optuna" in block)
    weights, data = trained_model
    for text, replacement in {
        '"rf_detr_nano"': "None",
        '"my_data"': repr(str(data)),
        '"coco"': repr(str(weights)),
        "epochs=10": "epochs=1, size=64, options={'default_hooks.report': None}",
        "n_trials=20": "n_trials=2",
    }.items():
        assert recipe.count(text) == 1
        recipe = recipe.replace(text, replacement)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(recipe, namespace)

    trials = namespace["study"].trials
    assert len({trial.params["lr"] for trial in trials}) == 2
    for trial in trials:
        work_dir = tmp_path / f"work_dirs/search/{trial.number}"
        assert read_logged_values(work_dir, "coco/bbox_mAP") == [trial.value]
        options = read_checkpoint(work_dir / "epoch_1.pth").metadata.options
        assert options["optim_wrapper.optimizer.lr"] == trial.params["lr"]
    assert namespace["study"].best_value == max(trial.value for trial in trials)
