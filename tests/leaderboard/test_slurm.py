import os
from functools import partial

import pytest

from detr_plugins.errors import InputError
from detr_plugins.leaderboard.slurm import call_on_slurm, parse_slurm_parameters

from ..support.dependencies import require_library

submitit = require_library("submitit")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["partition=gpu"], "needs time=MINUTES"),
        (["time=2:00:00"], "whole number"),
        (["time=5", "partiton=gpu"], "meant to be 'partition'"),
        (["time=5", "nodes=2"], "no parameter nodes"),
        (["time"], "KEY=VALUE"),
    ],
)
def test_invalid_parameters_are_rejected(assignments, message):
    with pytest.raises(InputError, match=message):
        parse_slurm_parameters(assignments)


def test_missing_slurm_is_an_input_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="Cannot submit to Slurm"):
        next(call_on_slurm([os.getpid], {}, tmp_path, print))


def test_array_has_the_parameters_and_is_canceled_on_interruption(tmp_path, monkeypatch):
    scripts = {
        "srun": "",
        "sacct": "",
        "sbatch": f'cp "$1" "{tmp_path}/submitted"; echo Submitted batch job 41',
        "scancel": f'echo "$1" >> "{tmp_path}/canceled"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(submitit.SlurmJob, "watcher", submitit.slurm.slurm.SlurmInfoWatcher())

    def interrupt(index, job_id):
        raise KeyboardInterrupt

    parameters = parse_slurm_parameters(["time=90", "partition=gpu", "mem=32G"])
    with pytest.raises(KeyboardInterrupt):
        next(call_on_slurm([os.getpid] * 2, parameters, tmp_path / "slurm", interrupt))
    lines = (tmp_path / "submitted").read_text().splitlines()
    for option in ("array=0-1%2", "time=90", "partition=gpu", "mem=32G", "gpus-per-node=1"):
        assert f"#SBATCH --{option}" in lines
    assert (tmp_path / "canceled").read_text().split() == ["41_0", "41_1"]


@pytest.mark.slow
def test_local_executor_reports_failures_and_requeues(tmp_path, monkeypatch):
    monkeypatch.setattr(submitit, "SlurmExecutor", submitit.LocalExecutor)
    monkeypatch.setattr(submitit.LocalJob, "_results_timeout_s", 0)
    marker_path = tmp_path / "timed_out"

    def time_out_once():
        if not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), submitit.JobEnvironment._usr_sig())
            return "not requeued"
        return "resumed"

    functions = [time_out_once, partial(int, "x"), partial(os._exit, 3)]
    outcomes = dict(call_on_slurm(functions, {}, tmp_path, lambda index, job_id: None))
    assert outcomes[0].value == "resumed"
    assert outcomes[1].error.startswith("ValueError: invalid literal")
    assert outcomes[2].error.startswith("Slurm job")
