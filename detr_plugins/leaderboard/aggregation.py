"""Turns an entry's runs into its row: chooses the setting on validation, and averages the seeds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import format_count
from .entries import Entry, Row, add_note
from .runs import Run

_ENTRY_KEYS = asdict(Entry("")).keys()
_AVERAGED_RESULT_KEYS = ("validation_AP", "training_seconds", "training_images_per_second")


def choose_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs of the setting with the best mean validation AP, or of the first in a tie.

    Return no run unless all are finished, because a mean without the failed seeds would be biased.
    """
    if not all(run.is_finished for run in runs):
        return []
    runs_by_setting: dict[str, list[Run]] = {}
    for run in runs:
        runs_by_setting.setdefault(repr(run.setting), []).append(run)

    def compute_mean_ap(setting_runs: list[Run]) -> float:
        return statistics.fmean(run.read_result()["validation_AP"] or 0 for run in setting_runs)

    return max(runs_by_setting.values(), key=compute_mean_ap)


def to_checkpoint_entry(run: Run) -> Entry:
    """Return the entry that measures the checkpoint of the finished `run`."""
    result = run.read_result()
    return Entry(
        run.name,
        weights=str(run.directory / result["weights"]),
        config=str(run.directory / result["config"]),
        accelerate=run.accelerate,
    )


def _average(values: Sequence[Any]) -> Any:
    """Average numbers, also inside lists and dictionaries. Text and flags keep their first value."""
    first = values[0]
    if any(value is None for value in values):
        return None
    if isinstance(first, (str, bool)) or all(value == first for value in values):
        return first
    if isinstance(first, dict):
        return {key: _average([value.get(key) for value in values]) for key in first}
    if isinstance(first, list):
        return list(map(_average, zip(*values, strict=True)))
    return statistics.fmean(values)


def _describe_run(run: Run, is_chosen: bool, details: Row) -> Row:
    """Return an item of a row's "runs"."""
    return {
        "seed": run.seed,
        "settings": {**run.arguments, **run.setting},
        "directory": str(run.directory),
        "chosen": is_chosen,
        **(run.read_result() if run.is_finished else {}),
        **{key: value for key, value in details.items() if key != "resampled_AP"},
    }


def _summarize_seeds(runs: Sequence[Run], measurements: Sequence[Row]) -> Row:
    results = [run.read_result() for run in runs]
    row = {
        **_average(measurements),
        **{key: _average([result[key] for result in results]) for key in _AVERAGED_RESULT_KEYS},
        "seed_count": len(runs),
        "setting": runs[0].setting or None,
    }
    if len(runs) > 1:
        row["AP_std"] = statistics.stdev(measurement["AP"] for measurement in measurements)
    if count := runs[0].scored_validation_count:
        row = add_note(row, f"chosen on {format_count(count, 'scored image')}, which raises AP")
    return row


def make_trained_row(
    entry: Entry,
    runs: Sequence[Run],
    checkpoint_rows: Mapping[Path, Row],
    training_errors: Mapping[Path, str],
) -> Row:
    """Return the row of an entry that trains. Both mappings are by run directory.

    Args:
        checkpoint_rows: The measured rows of the chosen runs' checkpoints.
        training_errors: The errors of the runs that failed.
    """
    measurements = {
        directory: {key: value for key, value in row.items() if key not in _ENTRY_KEYS}
        for directory, row in checkpoint_rows.items()
    }
    details = measurements | {
        run.directory: {"error": f"{training_errors[run.directory]} (see {run.log_path})"}
        for run in runs
        if not run.is_finished
    }
    descriptions = [
        _describe_run(run, run.directory in measurements, details.get(run.directory, {}))
        for run in runs
    ]
    row = {**asdict(entry), "runs": descriptions}
    for run, description in zip(runs, descriptions, strict=True):
        if "error" in description:
            return {**row, "error": f"{run}: {description['error']}"}
    chosen_runs = [run for run in runs if run.directory in measurements]
    return {**row, **_summarize_seeds(chosen_runs, list(measurements.values()))}
