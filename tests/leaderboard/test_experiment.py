"""Rows that train, from the command line. The models are tiny, and the images are generated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from detr_plugins import evaluate
from detr_plugins.cli import main
from detr_plugins.leaderboard import builder, execution, runner, training_run
from detr_plugins.leaderboard.processes import capture_outcome
from detr_plugins.leaderboard.runs import Run
from tools.shapes import write_shapes_dataset, write_split
from tools.toys import make_tiny_mmdet_config, shrink_pipeline

from ..support.dependencies import require_library
from ..support.forks import fork_leaderboard_processes
from ..support.runs import ROOT, write_user_config

pytestmark = pytest.mark.slow

TRAINED_WEIGHTS = ROOT / "tests/released/0.1.0/best.pth"
FAST_OPTIONS = {
    "default_hooks.report": None,
    "train_dataloader.num_workers": 0,
    "val_dataloader.num_workers": 0,
    "tuned": False,
    "precision": "fp32",
}
FINE_TUNED = {
    "name": "fine-tuned",
    "weights": str(TRAINED_WEIGHTS),
    "train": {"epochs": 1, "size": 64, "batch_size": 2, "options": FAST_OPTIONS},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = write_shapes_dataset(tmp_path_factory.mktemp("shapes"), 4, 3, [(64, 64)])
    write_split(directory, "test", 4, [(64, 64)], seed=9)
    return directory


@pytest.fixture
def run_leaderboard(data, tmp_path, monkeypatch, capsys):
    """A function that runs the command on a list of models, and returns its output."""
    fork_leaderboard_processes(monkeypatch)

    def run(models, *flags, status=0, data=data):
        (tmp_path / "models.yaml").write_text(yaml.safe_dump(models))
        arguments = tmp_path / "models.yaml", "--data", data, "--out", tmp_path / "out", *flags
        actual_status = main(["leaderboard", *map(str, arguments)])
        captured = capsys.readouterr()
        assert actual_status == status, captured
        return captured.out + captured.err

    return run


@pytest.fixture
def _without_isolation(monkeypatch):
    """Validate and measure in this process, whose models and kernels are already initialized."""
    for module in (builder, runner):
        monkeypatch.setattr(
            module, "call_in_subprocess", lambda function, *arguments: function(*arguments)
        )


def read_rows(directory):
    rows = json.loads((directory / "out/leaderboard.json").read_text())["rows"]
    return {row["name"]: row for row in rows}


@pytest.mark.usefixtures("_without_isolation")
def test_grid_is_chosen_on_validation_and_only_missing_runs_train(
    run_leaderboard, data, tmp_path, monkeypatch
):
    def call_in_this_process(functions, *_):
        yield from enumerate(map(capture_outcome, functions))

    model = {**FINE_TUNED, "grid": {"lr": [0.05, 1e-6]}}
    failing_options = {**FAST_OPTIONS, "optim_wrapper.clip_grad.max_norm": "not a number"}
    failing = {**FINE_TUNED, "name": "failing", "train": {"epochs": 1, "options": failing_options}}
    with monkeypatch.context() as patch:  # For speed. The last run below has its own process.
        patch.setattr(execution, "call_in_parallel", call_in_this_process)
        assert "To train: 3 of 3 runs." in run_leaderboard([failing, model], status=1)
    rows = read_rows(tmp_path)
    assert rows["failing"]["error"].startswith("'failing', seed 0: TypeError")
    assert "Traceback" in Path(rows["failing"]["runs"][0]["directory"], "output.log").read_text()
    row = rows["fine-tuned"]
    worse_run, better_run = row["runs"]
    assert row["setting"] == {"lr": 1e-6}
    assert "one seed" in row["note"]
    assert worse_run["settings"]["lr"] == 0.05
    assert worse_run["validation_AP"] < better_run["validation_AP"]
    assert "AP" not in worse_run
    assert len(list(tmp_path.glob("out/rows/*.json"))) == 1
    weights = f"{better_run['directory']}/best.pth"
    for split, key in (("test", "AP"), ("val", "validation_AP")):
        expected_ap = evaluate(weights, data, split=split, precision="fp32")["AP"]
        assert row[key] == pytest.approx(expected_ap, abs=1e-4)

    renamed_model = {**FINE_TUNED, "name": "renamed", "grid": {"lr": [1e-6]}, "seeds": [0, 1]}
    plan = run_leaderboard([renamed_model], "--dry-run")
    assert plan.count("finished") == plan.count("to run") == 1
    assert "To train: 1 of 2 runs." in run_leaderboard([renamed_model])
    first_run, second_run = read_rows(tmp_path)["renamed"]["runs"]
    assert first_run == better_run
    assert torch.load(f"{second_run['directory']}/best.pth", weights_only=True)["meta"]["seed"] == 1
    assert "Validation AP against training time" in (tmp_path / "out/leaderboard.html").read_text()


@pytest.mark.usefixtures("_without_isolation")
def test_run_is_identified_by_content_and_not_by_paths(run_leaderboard, data, tmp_path):
    def get_directory(data, **train):
        (tmp_path / "models.yaml").write_text(
            yaml.safe_dump([{"name": "a", "config": "my.py", "train": train}])
        )
        options = builder.LeaderboardOptions(
            tmp_path / "models.yaml", [data], "test", "fp32", tmp_path / "out"
        )
        (run,) = builder.list_runs(options)
        return run.directory

    config_path = write_user_config(tmp_path)
    directories = [get_directory(data), get_directory(data, lr=0.5)]
    copied_data = shutil.copytree(data, tmp_path / "copy")
    assert get_directory(copied_data) == directories[0]
    labels_path = copied_data / "annotations/instances_train.json"
    labels = json.loads(labels_path.read_text())
    labels_path.write_text(json.dumps({**labels, "annotations": labels["annotations"][1:]}))
    directories.append(get_directory(copied_data))
    config_path.write_text(f"{config_path.read_text()}\nvalidation_loss = True")
    directories.append(get_directory(data))
    assert len(set(directories)) == 4
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("_without_isolation")
def test_every_invalid_row_is_reported_before_any_run(run_leaderboard, tmp_path):
    write_user_config(tmp_path)
    grids = {
        "lrr is not a setting": {"lrr": [1, 2]},
        "model.head.num_clases is not a setting": {"model.head.num_clases": [1]},
        "optimizer.weight_decy is not a setting": {"optim_wrapper.optimizer.weight_decy": [0]},
        "lr must be a number above 0": {"lr": [1e-4, -1]},
        "lr=0.1 and lr=0.1 give the same run": {"lr": [0.1, 0.1]},
    }
    models = [{"name": "valid", "config": "my.py", "train": {}}]
    models += [
        {**models[0], "name": f"m{index}", "grid": grid}
        for index, grid in enumerate(grids.values())
    ]
    models.append({"name": "checkpoint", "weights": "missing.pth"})
    output = run_leaderboard(models, status=2)
    for message in (*grids, "No weights at missing.pth"):
        assert message in output
    assert "'valid'" not in output
    assert not (tmp_path / "out").exists()


def test_interrupted_run_resumes_with_its_time_and_curve(data, tmp_path, monkeypatch):
    arguments = {"config": str(write_user_config(tmp_path)), "data": str(data), "epochs": 2}
    run = Run("a", {}, 0, arguments, False, tmp_path / "run")

    def interrupt_second_epoch(self, runner):
        if runner.epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training_run.TimingHook, "before_train_epoch", interrupt_second_epoch)
        training_run.train_run(run)
    assert run.get_status() == "to resume"
    saved_info = torch.load(run.directory / "best.pth", weights_only=True)["message_hub"]
    (first_point,) = saved_info["runtime_info"]["leaderboard_timing"]["curve"]

    training_run.train_run(run)
    result = run.read_result()
    assert run.log_path.read_text().count("Saving checkpoint at 1 epochs") == 1
    assert result["validation_curve"][0] == first_point
    assert first_point[0] < result["validation_curve"][1][0] <= result["training_seconds"]
    saved_info = torch.load(run.directory / "epoch_2.pth", weights_only=True)["message_hub"]
    assert saved_info["runtime_info"]["leaderboard_timing"]["images"] == 2 * 4


@pytest.mark.usefixtures("_without_isolation")
def test_mmdetection_config_trains_in_a_submitit_job(run_leaderboard, tmp_path, monkeypatch):
    submitit = require_library("submitit")

    class LocalExecutor(submitit.LocalExecutor):
        _valid_parameters = submitit.SlurmExecutor._valid_parameters

        def _internal_update_parameters(self, time, **_):
            super()._internal_update_parameters(timeout_min=time)

    monkeypatch.setattr(submitit, "SlurmExecutor", LocalExecutor)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    config = make_tiny_mmdet_config("mmdet::detr/detr_r50_8xb2-150e_coco.py")
    for split in ("train", "val", "test"):
        loader = config[f"{split}_dataloader"]
        loader.dataset.pipeline = shrink_pipeline(loader.dataset.pipeline)
        loader.update(num_workers=0, persistent_workers=False)
    config.dump(tmp_path / "stock.py")
    train = {"epochs": 1, "options": {"default_hooks.report": None}}
    models = [{"name": "stock", "config": "stock.py", "train": train}]
    assert "submitted as job" in run_leaderboard(models, "--split", "val", "--slurm", "time=10")
    row = read_rows(tmp_path)["stock"]
    assert row["model"] == "DETR"
    assert row["training_images_per_second"] > 0
    assert row["note"].startswith("chosen on 3 scored images, which raises AP")
