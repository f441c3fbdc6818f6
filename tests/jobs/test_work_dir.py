"""A run replaces no user file, and no other run's checkpoint."""

import subprocess
import sys

import pytest
from mmengine import Config

from detr_plugins.errors import InputError

from ..support.runs import (
    CLASSES,
    build_mim_job,
    read_directory_files,
    read_logged_values,
    write_user_config,
)


@pytest.mark.slow
def test_second_run_and_rerun_use_new_work_dirs(shapes, tmp_path, log_messages):
    config_path = write_user_config(tmp_path, shapes)
    work_dir = tmp_path / "run"
    build_mim_job(config_path, work_dir).train()
    expected_files = read_directory_files(work_dir)
    build_mim_job(config_path, work_dir).train()
    build_mim_job(work_dir / "my.py").train()
    assert read_directory_files(work_dir) == expected_files
    step_counts = [len(read_logged_values(tmp_path / name)) for name in ("run", "run_2", "run_3")]
    assert step_counts == [4, 4, 4]
    assert sum("holds an earlier run" in line for line in log_messages) == 2
    build_mim_job(config_path, work_dir, load_from=str(work_dir / "best.pth")).test()
    assert read_directory_files(work_dir) == expected_files


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_work_dir_with_only_best_checkpoint_is_rejected(flags, shapes, tmp_path, run_command):
    (tmp_path / "best.pth").write_text("user data")
    assert "holds checkpoints" in run_command(
        "train", write_user_config(tmp_path, shapes), "--work-dir", tmp_path, *flags, status=2
    )
    assert (tmp_path / "best.pth").read_text() == "user data"


@pytest.mark.slow
def test_user_config_in_work_dir_is_not_overwritten(shapes, tmp_path, run_command):
    config_path = write_user_config(tmp_path, shapes)
    text = config_path.read_text()
    run_command("train", config_path, "--work-dir", tmp_path)
    assert config_path.read_text() == text
    assert Config.fromfile(tmp_path / "my_resolved.py").classes == list(CLASSES)


@pytest.mark.slow
def test_concurrent_run_is_rejected_and_killed_process_releases_lock(shapes, tmp_path):
    script = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    config_path = write_user_config(tmp_path, shapes)
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / ".lock"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as lock_holder:
        lock_holder.stdout.readline()
        with pytest.raises(InputError, match="Another run is using"):
            build_mim_job(config_path, tmp_path).train()
        lock_holder.kill()
    build_mim_job(config_path, tmp_path).train()
    assert (tmp_path / "best.pth").is_file()
