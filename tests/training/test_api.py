"""`--resume` with only a work directory, and the command that the summary suggests."""

import shlex
import shutil

import pytest
from mmengine import Config

import detr_plugins
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration import accessors
from detr_plugins.errors import InputError
from tools.toys import make_tiny_config

from ..support.runs import ROOT, read_logged_values, save_untrained_checkpoint, write_user_config


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished_run")
    config = make_tiny_config("detr_r50")
    config.default_hooks.report = None
    config.default_hooks.logger.interval = 1
    config.dump(directory / "my.py")
    weights = save_untrained_checkpoint("detr_r50", directory)
    options = {"epochs": 1, "size": 64, "lr": 3e-4, "batch_size": 4}
    return detr_plugins.train(
        directory / "my.py", shapes, weights, work_dir=directory / "run", **options
    )


@pytest.fixture
def work_dir(finished_run, tmp_path):
    return shutil.copytree(finished_run.folder, tmp_path / "run")


@pytest.mark.slow
def test_resuming_with_and_without_the_config_gives_equal_results(
    finished_run, work_dir, tmp_path, run_command
):
    reference_dir = shutil.copytree(work_dir, tmp_path / "reference")
    user_config = finished_run.folder.parent / "my.py"
    (work_dir / "notes.py").write_text("raise SystemExit")
    for epochs in (2, 3):
        run_command("train", "--resume", "--work-dir", work_dir, "--epochs", epochs)
        run_command(
            "train", user_config, "--resume", "--work-dir", reference_dir, "--epochs", epochs
        )

    assert len(read_logged_values(work_dir, "base_lr")) == 6
    assert read_logged_values(work_dir, "base_lr") == pytest.approx(
        read_logged_values(reference_dir, "base_lr")
    )
    actual, expected = (
        read_checkpoint(directory / "epoch_3.pth").metadata.to_dict()
        for directory in (work_dir, reference_dir)
    )
    assert accessors.equals_any(actual, [expected])
    assert sorted(path.name for path in work_dir.glob("*.py")) == ["my.py", "notes.py"]
    assert Config.fromfile(work_dir / "my.py").train_cfg.max_epochs == 3


@pytest.mark.slow
def test_rejected_resume_keeps_the_resolved_config(work_dir, run_command):
    text = (work_dir / "my.py").read_text()
    options = "--cfg-options", "classes=[disc]"
    assert "was trained on" in run_command(
        "train", "--resume", "--work-dir", work_dir, *options, status=2
    )
    assert (work_dir / "my.py").read_text() == text


def test_resuming_requires_a_work_dir_with_a_resolved_config(tmp_path):
    write_user_config(tmp_path)
    with pytest.raises(InputError, match="has no resolved config"):
        detr_plugins.train(resume=True, work_dir=tmp_path)
    with pytest.raises(InputError, match="give the run's --work-dir"):
        detr_plugins.train(resume=True)


@pytest.mark.slow
def test_next_command_omits_a_config_that_is_not_needed(finished_run):
    weights = shlex.quote(str(finished_run.weights))
    expected = f"Next: detr-plugins predict IMAGES --weights {weights} --out detections"
    assert str(finished_run).endswith(expected)


@pytest.mark.slow
def test_next_command_runs_for_a_custom_component(shapes, tmp_path, run_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copytree(shapes / "val", "IMAGES")
    config = make_tiny_config(ROOT / "docs/examples/grid_detr.py")
    config.model.transformer.num_queries = 16
    config.default_hooks.report = None
    run = detr_plugins.train(config, shapes, work_dir="my run", epochs=1, size=64)
    environment, _, *arguments = shlex.split(str(run).rpartition("Next: ")[2])
    assert environment == f"PYTHONPATH={ROOT}"
    run_command(*arguments)
    assert (tmp_path / "detections/predictions.json").is_file()
