"""Validates the entries without training, and lists their runs."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..configuration.configs import load_config
from ..configuration.overrides import replace_values
from ..errors import InputError
from ..evaluation.predictions_file import read_predictions
from ..files import hash_files
from ..jobs.arguments import TrainingArguments
from ..jobs.resolve import Job, resolve_training_job
from ..runtimes.factory import read_model_metadata
from ..structures.annotations import Annotations
from ..structures.holdout import exclude_training_images
from ..training.failures import explain_failures
from ..training.runner import SafeRunner
from .entries import Entry
from .processes import describe_error
from .runs import Run
from .training_spec import apply_setting, format_setting, list_settings

# The content of the first three identifies a run, and not their paths. A logger changes no result.
_UNHASHED_ARGUMENTS = ("config", "data", "weights", "logger")


def _build_components(job: Job) -> None:
    """Build on the CPU what the run will build, because only a constructor knows its arguments."""
    # Without a visualizer, no logger records this as a run.
    config = replace_values(job.config, {"device": "cpu", "visualizer": None})
    with redirect_stdout(StringIO()), explain_failures(job.config, job.overrides):
        runner = SafeRunner.from_job(job._replace(config=config), start_time=0, quiet=True)
        _ = runner.train_loop, runner.val_loop
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        if runner.param_schedulers is not None:
            runner.build_param_scheduler(runner.param_schedulers)


def _hash_annotations(annotations: Annotations) -> str:
    columns = annotations.image_indices, annotations.labels, annotations.xywh_boxes
    content = (
        annotations.classes,
        [image.content_hash for image in annotations.images],
        [column.tolist() for column in (*columns, annotations.crowd, annotations.ignored)],
        None if annotations.masks is None else annotations.masks.tolist(),
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _get_directory_name(arguments: Mapping[str, Any], job: Job, accelerate: bool) -> str:
    """Return the config's name and a hash of the inputs, which is independent of the hardware."""
    config = arguments.get("config")
    datasets = (
        job.data.get_annotations("train") + job.data.get_annotations("val") if job.data else []
    )
    inputs = (
        config and load_config(config).to_dict(),
        sorted(item for item in arguments.items() if item[0] not in _UNHASHED_ARGUMENTS),
        job.weights and hash_files(job.weights.path),
        list(map(_hash_annotations, datasets)),
        accelerate,
    )
    inputs_hash = hashlib.sha256(repr(inputs).encode()).hexdigest()
    config_name = re.sub(r"[^\w-]", "_", Path(config or "model").stem)
    return f"{config_name[:80]}_{inputs_hash[:12]}"


def _plan_entry(
    entry: Entry,
    default_arguments: Mapping[str, Any],
    annotations: Annotations,
    runs_directory: Path,
    scratch_directory: str,
) -> list[Run]:
    settings = list_settings(entry.grid)
    earlier_settings: dict[str | Path, str] = {}  # By resolved config, and by directory.
    runs = []
    for setting in settings:
        arguments = apply_setting({**default_arguments, **entry.get_training_arguments()}, setting)
        request = TrainingArguments(**arguments, work_dir=scratch_directory).to_request()
        job = resolve_training_job(request)
        exclude_training_images(annotations, (job.metadata.trained_on or "").split())
        if len(settings) > 1 and not (job.data and job.config.get("val_cfg") is not None):
            raise InputError("grid needs validation on the data, to choose a setting.")
        directory = runs_directory / _get_directory_name(arguments, job, entry.accelerate)
        for identity in (repr(job.config.to_dict()), directory):
            if identity in earlier_settings:
                raise InputError(
                    f"The grid's settings {earlier_settings[identity]} and "
                    f"{format_setting(setting)} give the same run."
                )
            earlier_settings[identity] = format_setting(setting)

        validation_hashes = job.data.get_content_hashes("val") if job.data else set()
        setting_runs = [
            Run(
                name=entry.name,
                setting=setting,
                seed=seed,
                arguments=arguments,
                accelerate=entry.accelerate,
                directory=directory / f"seed_{seed}",
                scored_validation_count=len(validation_hashes & annotations.get_content_hashes()),
            )
            for seed in entry.get_seeds()
        ]
        if not all(run.is_finished for run in setting_runs):
            _build_components(job)
        runs += setting_runs
    return runs


def plan_runs(
    entries: Sequence[Entry],
    default_arguments: Mapping[str, Any],
    annotations: Annotations,
    runs_directory: Path,
) -> tuple[list[Run], list[str]]:
    """Return the runs of `entries`, and a message for each entry that is invalid.

    It writes nothing to `runs_directory`. It builds runners, which change global state.

    Args:
        default_arguments: Arguments of `detr_plugins.train`, which an entry may override.
        annotations: The ground truth that the leaderboard scores.
    """
    runs = []
    errors = []
    for entry in entries:
        try:
            if entry.is_trained:
                with TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
                    runs += _plan_entry(
                        entry, default_arguments, annotations, runs_directory, scratch_directory
                    )
            elif entry.weights:
                read_model_metadata(entry.weights, entry.config)
            elif entry.predictions:
                read_predictions(Path(entry.predictions), annotations)
        except Exception as error:  # A config can make the framework raise any type.
            errors.append(f"{entry.name!r}: {describe_error(error)}")
    return runs, errors
