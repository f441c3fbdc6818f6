"""Trains the runs that are not finished, on this machine's GPUs or on Slurm."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from ..errors import format_count
from ..outputs import OutputType, check_output
from .processes import call_in_parallel
from .runs import Run
from .slurm import call_on_slurm
from .training_run import train_run


def list_gpu_environments() -> list[dict[str, str]]:
    """Return the environment variables that select each visible GPU, or one empty mapping."""
    gpu_count = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible_devices.split(",") if visible_devices else list(map(str, range(gpu_count)))
    return [{"CUDA_VISIBLE_DEVICES": gpu_id.strip()} for gpu_id in gpu_ids[:gpu_count]] or [{}]


def execute_runs(
    runs: Sequence[Run],
    slurm_parameters: Mapping[str, Any] | None,
    output_directory: Path,
    log_message: Callable[[str], object],
) -> dict[Path, str]:
    """Train the unfinished runs, and return the error of each that failed, by its directory."""
    unique_runs = list({run.directory: run for run in runs}.values())
    pending_runs = [run for run in unique_runs if not run.is_finished]
    if not pending_runs:
        return {}
    for run in pending_runs:
        check_output(run.log_path, OutputType.LOG)
    log_message(f"To train: {len(pending_runs)} of {format_count(len(unique_runs), 'run')}.")

    def log_start(index: int, job_id: str | None = None) -> None:
        run = pending_runs[index]
        action = "started" if job_id is None else f"submitted as job {job_id}"
        log_message(f"{run}: {action}, with its log in {run.log_path}")

    functions = [partial(train_run, run) for run in pending_runs]
    if slurm_parameters is None:
        outcomes = call_in_parallel(functions, list_gpu_environments(), log_start)
    else:
        outcomes = call_on_slurm(functions, slurm_parameters, output_directory / "slurm", log_start)

    errors = {}
    columns = "Runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with closing(outcomes), Progress(*columns) as progress:
        finished_count = len(unique_runs) - len(pending_runs)
        task = progress.add_task("", total=len(unique_runs), completed=finished_count)
        for index, outcome in outcomes:
            run = pending_runs[index]
            if outcome.error is not None:
                errors[run.directory] = outcome.error
            log_message(f"{run}: {'finished' if outcome.error is None else 'failed'}")
            progress.advance(task)
    return errors
