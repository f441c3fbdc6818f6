"""Calls functions in the jobs of a Slurm array, through submitit."""

import json
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError, format_suggestion
from ..optional import import_optional
from ..validation import check_count
from .processes import Outcome, capture_outcome

POLL_INTERVAL_SECONDS = 1
_DEFAULT_PARAMETERS = {"job_name": "detr-plugins", "gpus_per_node": 1, "cpus_per_task": 8}
_TASK_COUNT_PARAMETERS = {"nodes", "ntasks_per_node", "map_count"}


def _import_submitit() -> Any:
    return import_optional("submitit", "--slurm")


def parse_slurm_parameters(assignments: Sequence[str]) -> dict[str, Any]:
    """Return the parameters of `submitit.SlurmExecutor`. A VALUE in KEY=VALUE is JSON, or text."""
    valid_keys = _import_submitit().SlurmExecutor._valid_parameters() - _TASK_COUNT_PARAMETERS
    parameters: dict[str, Any] = dict(_DEFAULT_PARAMETERS)
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--slurm takes KEY=VALUE, not {assignment}.")
        if key not in valid_keys:
            advice = format_suggestion(key, valid_keys) or f" Use {', '.join(sorted(valid_keys))}."
            raise InputError(f"--slurm has no parameter {key}.{advice}")
        parameters[key] = text
        with suppress(ValueError):
            parameters[key] = json.loads(text)
    if "time" not in parameters:  # submitit's default is 5 minutes.
        raise InputError("--slurm needs time=MINUTES, the time limit of each job.")
    check_count("time, in minutes,", parameters["time"])
    return parameters


class _ResumableCall:
    """submitit requeues a job at its time limit only if its function has `checkpoint`."""

    def __call__(self, function: Callable[[], Any]) -> Outcome:
        return capture_outcome(function)

    def checkpoint(self, function: Callable[[], Any]) -> Any:
        return _import_submitit().helpers.DelayedSubmission(self, function)


def _read_outcome(job: Any) -> Outcome:
    if job.exception() is None:
        return job.result()
    return Outcome(error=f"Slurm job {job.job_id} ended as {job.state}. See {job.paths.stderr}.")


def call_on_slurm(
    functions: Sequence[Callable[[], Any]],
    parameters: Mapping[str, Any],
    log_directory: Path,
    on_submit: Callable[[int, str], object],
) -> Generator[tuple[int, Outcome]]:
    """Submit a job for each function, and yield its index and outcome when it ends.

    A function must resume its work when it is called again. `on_submit` receives its index and its
    job's id. Closing the generator cancels the jobs that have not ended.
    """
    submitit = _import_submitit()
    try:
        executor = submitit.SlurmExecutor(log_directory)
        executor.update_parameters(**parameters)
        with submitit.helpers.clean_env():  # This command may be a Slurm job itself.
            jobs = executor.map_array(_ResumableCall(), functions)
    except RuntimeError as error:  # There is no Slurm, or sbatch rejected the parameters.
        raise InputError(f"Cannot submit to Slurm: {error}") from error
    try:
        for index, job in enumerate(jobs):
            on_submit(index, job.job_id)
        for job in submitit.helpers.as_completed(jobs, poll_frequency=POLL_INTERVAL_SECONDS):
            yield jobs.index(job), _read_outcome(job)
    finally:
        for job in jobs:
            if not job.done():
                job.cancel(check=False)
