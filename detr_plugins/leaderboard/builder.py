"""Builds the leaderboard's files from a list of models: validates, trains, measures and ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..data.splits import load_panoptic_split
from ..errors import InputError
from ..evaluation.scoring import load_ground_truth
from ..files import as_paths
from ..structures.annotations import Annotations
from ..structures.holdout import exclude_training_images
from .aggregation import choose_runs, make_trained_row, to_checkpoint_entry
from .entries import Entry, Row, read_entries
from .execution import execute_runs
from .planning import plan_runs
from .processes import SubprocessError, call_in_subprocess
from .protocol import describe_protocol, select_common_ground_truth
from .ranking import rank_rows
from .runner import measure_entries
from .runs import RUNS_DIRECTORY_NAME, Run
from .writing import check_output_paths, write_leaderboard


@dataclass(frozen=True)
class LeaderboardOptions:
    """The command's options. Without `slurm_parameters`, the runs train on this machine."""

    models_path: Path
    data: Sequence[str]
    split: str
    precision: str
    output_directory: Path
    crowds_as_objects: bool = False
    slurm_parameters: Mapping[str, Any] | None = None


class _Inputs(NamedTuple):
    entries: list[Entry]
    annotations: Annotations


def _read_inputs(options: LeaderboardOptions) -> _Inputs:
    entries = read_entries(options.models_path)
    input_paths = [options.models_path, *(entry.predictions for entry in entries)]
    check_output_paths(options.output_directory, input_paths)
    annotations = load_ground_truth(
        options.data,
        options.split,
        strict=True,
        needs_images=any(entry.weights or entry.is_trained for entry in entries),
        crowds_as_objects=options.crowds_as_objects,
    )
    annotations.check_scorable()
    return _Inputs(entries, annotations)


def _validate_entries(inputs: _Inputs, options: LeaderboardOptions) -> list[Run]:
    """Return the runs, or raise an `InputError` that lists every invalid entry."""
    default_arguments = {
        "data": [str(path) for path in as_paths(options.data)],
        "crowds_as_objects": options.crowds_as_objects,
    }
    runs_directory = options.output_directory / RUNS_DIRECTORY_NAME
    try:
        runs, errors = call_in_subprocess(
            plan_runs, inputs.entries, default_arguments, inputs.annotations, runs_directory
        )
    except SubprocessError as error:
        raise InputError(f"Cannot validate {options.models_path}: {error}") from error
    if errors:
        raise InputError("\n".join([f"{options.models_path} has invalid models.", *errors]))
    return runs


def list_runs(options: LeaderboardOptions) -> list[Run]:
    """Validate every entry, and return the runs. Nothing is trained or written."""
    return _validate_entries(_read_inputs(options), options)


def _select_ground_truth(
    entries: Sequence[Entry],
    annotations: Annotations,
    precision: str,
    log_message: Callable[[str], object],
) -> tuple[Annotations, set[str], dict]:
    """Return the common ground truth, the hashes of its excluded images, and the protocol."""
    annotations, training_hashes, unknown_classes = select_common_ground_truth(entries, annotations)
    scored_annotations, excluded_count = exclude_training_images(annotations, training_hashes)
    scored_annotations.check_scorable()
    if excluded_count:
        counts = f"{excluded_count} of {len(annotations.images)} images"
        log_message(f"Left out, because a model trained on them: {counts}.")
    protocol = describe_protocol(scored_annotations, precision)
    protocol["classes_left_out"] = unknown_classes
    return annotations, training_hashes, protocol


def make_leaderboard(
    options: LeaderboardOptions, log_message: Callable[[str], object]
) -> tuple[list[Row], dict]:
    """Return the ranked rows and the protocol. The output files are rewritten after each model.

    All training ends before the first measurement, so that it cannot disturb a latency.
    """
    inputs = _read_inputs(options)
    entries = inputs.entries
    trained_names = [entry.name for entry in entries if entry.is_trained]
    runs = _validate_entries(inputs, options) if trained_names else []
    output_directory = options.output_directory
    training_errors = execute_runs(runs, options.slurm_parameters, output_directory, log_message)

    runs_by_name = {name: [run for run in runs if run.name == name] for name in trained_names}
    checkpoints_by_name = {
        name: {run.directory: to_checkpoint_entry(run) for run in choose_runs(entry_runs)}
        for name, entry_runs in runs_by_name.items()
    }
    measured_entries = [entry for entry in entries if not entry.is_trained]
    for checkpoints in checkpoints_by_name.values():
        measured_entries += checkpoints.values()
    annotations, training_hashes, protocol = _select_ground_truth(
        measured_entries, inputs.annotations, options.precision, log_message
    )
    measure = partial(
        measure_entries,
        annotations=annotations,
        protocol=protocol,
        output_directory=output_directory,
        excluded_hashes=training_hashes,
        read_panoptic=partial(load_panoptic_split, options.data, options.split),
    )

    rows = []
    for entry in entries:
        if entry.is_trained:
            checkpoints = checkpoints_by_name[entry.name]
            checkpoint_rows = dict(zip(checkpoints, measure(checkpoints.values()), strict=True))
            row = make_trained_row(
                entry, runs_by_name[entry.name], checkpoint_rows, training_errors
            )
        else:
            (row,) = measure([entry])
        rows.append(row)
        write_leaderboard(rank_rows(rows), protocol, output_directory)
        status = "failed" if "error" in row else "done"
        log_message(f"{len(rows)} of {len(entries)}: {row['name']!r} {status}")
    return rank_rows(rows), protocol
