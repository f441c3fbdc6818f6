"""`detr_plugins.train`, which `detr-plugins train` calls."""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from ..checkpoints.reading import CheckpointReader
from ..checkpoints.serialization import build_stored_config
from ..configuration.configs import ConfigSource
from ..configuration.datasets import get_plugin_datasets
from ..configuration.overrides import replace_values
from ..data.dataset_spec import DatasetSpec
from ..data.splits import SplitList
from ..errors import InputError, format_names
from ..evaluation.report import REPORT_FILE_NAME
from ..files import Paths
from ..jobs.arguments import TrainingArguments
from ..jobs.request import Request
from ..jobs.resolve import Job
from ..jobs.work_dir import BEST_CHECKPOINT_NAME, find_latest_checkpoint
from .detection_job import build_test_runner, build_training_runner
from .history import CLASS_AP_PREFIX, get_history, get_initial_metrics, get_main_metric_history
from .progress import ProgressHook, format_duration, format_metrics
from .runner import SafeRunner
from .timed_loop import format_epoch, is_timed
from .validation_subset import describe_subset


@dataclass(frozen=True)
class Trained:
    """The result of a training run. Metrics have MMDetection's names, such as 'coco/bbox_mAP'.

    Attributes:
        weights: The best checkpoint, or the latest one if the run saved no best.
        folder: The work directory.
        best_epoch: The epoch of the best validation, which is fractional in a run with `minutes`.
        validation: The validation metrics of the best epoch.
        test: The metrics on the test split, or None if none was evaluated.
        seconds: The duration of the run, including the test.
        ap_by_class: The box AP of the best epoch, by class name.
        notes: Sentences on what was skipped to meet the time limit, and on a lack of improvement.
        required_config: The resolved config, if `weights` cannot be loaded without it.
        initial_validation: The validation metrics of the initial weights, or None if these lack a
            class, or if there was no time to validate them.
    """

    weights: Path
    folder: Path
    best_epoch: float | None
    validation: dict[str, float]
    test: dict[str, float] | None
    seconds: float
    ap_by_class: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    required_config: Path | None = None
    initial_validation: dict[str, float] | None = None

    def _format_predict_command(self) -> str:
        command = ["detr-plugins", "predict", "IMAGES", "--weights", str(self.weights)]
        environment = ""
        if self.required_config:
            command += ["--config", str(self.required_config)]
            if python_path := os.environ.get("PYTHONPATH"):  # For the config's `custom_imports`.
                environment = f"PYTHONPATH={shlex.quote(python_path)} "
        return environment + shlex.join([*command, "--out", "detections"])

    def __str__(self) -> str:
        lines = [f"Finished in {format_duration(self.seconds)}."]
        if self.initial_validation:
            lines.append(f"Initial weights: {format_metrics(self.initial_validation)}")
        if self.validation:
            epoch = format_epoch(self.best_epoch or 0)
            lines.append(f"Best: epoch {epoch}, {format_metrics(self.validation)}")
        if len(self.ap_by_class) > 1:
            ascending = sorted(self.ap_by_class.items(), key=lambda pair: pair[1])
            class_aps = format_names([f"{name} {ap:.3f}" for name, ap in ascending], 20)
            lines.append(f"AP by class, lowest first: {class_aps}")
        if self.test:
            lines.append(f"Test split: {format_metrics(self.test)}")
        lines += self.notes
        if (self.folder / REPORT_FILE_NAME).is_file():
            lines.append(f"Report: {self.folder / REPORT_FILE_NAME}")
        if self.weights.is_file():
            lines.append(f"Next: {self._format_predict_command()}")
        return "\n".join(lines)


def _find_test_splits(config: Config) -> list[SplitList]:
    """Return the splits named 'test'. A data set without one would fall back to another split."""
    specs = [DatasetSpec.from_config(dataset) for dataset in get_plugin_datasets(config, "test")]
    splits = [spec.get_split("test") for spec in specs if not spec.ann_file]
    return [split for split in splits if split[0].name == "test"]


def _evaluate_test_split(
    job: Job, weights: Path, reader: CheckpointReader
) -> dict[str, float] | None:
    config = replace_values(job.config, {"load_from": str(weights)})
    try:
        return build_test_runner(Request(config, job.overrides, reader=reader), quiet=True).test()
    except InputError as error:  # Training has succeeded, so its result is still returned.
        print(f"The test split was not evaluated: {error}")
        return None


def _get_best_validation(runner: Runner) -> tuple[float | None, dict[str, float], dict[str, float]]:
    """Return the best epoch, its metrics and its AP by class."""
    scores = get_main_metric_history(runner)
    best_epoch, _ = max(scores, key=lambda point: point[1], default=(None, 0))
    metrics = {
        name: value
        for name, points in get_history(runner).items()
        for epoch, value in points
        if epoch == best_epoch and name != "loss"
    }
    class_keys = [key for key in metrics if key.startswith(CLASS_AP_PREFIX)]
    ap_by_class = {key.removeprefix(CLASS_AP_PREFIX): metrics.pop(key) for key in class_keys}
    return best_epoch, metrics, ap_by_class


def _requires_config(weights: Path, reader: CheckpointReader) -> bool:
    """Return whether the checkpoint describes a component that only a config may name."""
    try:
        build_stored_config(reader.read(weights))
    except InputError:
        return True
    return False


def _describe_initial_validation(runner: SafeRunner, best_metrics: dict[str, float]) -> list[str]:
    """Return a note if the initial weights were not validated in time, or if they beat every epoch."""
    initial_metrics = get_initial_metrics(runner)
    if runner.knows_classes and best_metrics and not initial_metrics:
        return ["There was no time to validate the initial weights."]
    main_key = next(iter(best_metrics), None)
    if main_key in initial_metrics and initial_metrics[main_key] > best_metrics[main_key]:
        return ["The initial weights score higher than every epoch. Try a lower learning rate."]
    return []


def _finish_run(runner: SafeRunner, has_test_split: bool) -> Trained:
    """Evaluate the best checkpoint on the test split, if there is time, and collect the results."""
    work_dir = Path(runner.work_dir)
    weights = work_dir / BEST_CHECKPOINT_NAME
    if not weights.is_file():
        weights = find_latest_checkpoint(work_dir) or work_dir
    notes = []
    if subset := describe_subset(runner):
        notes.append(f"To keep the time limit, the run used a random {subset}.")
    should_test = has_test_split
    if has_test_split and is_timed(runner) and not runner.train_loop.has_time_for_test:
        should_test = False
        notes.append("There was no time for the test split. `detr-plugins evaluate` scores it.")
    required_config = None
    test_metrics = None
    if weights.is_file():
        reader = CheckpointReader()
        if _requires_config(weights, reader):
            required_config = runner.config_path
        if should_test:
            test_metrics = _evaluate_test_split(runner.job, weights, reader)
    if test_metrics:
        runner.call_hook("after_test_split", metrics=test_metrics)
    best_epoch, validation_metrics, ap_by_class = _get_best_validation(runner)
    notes += _describe_initial_validation(runner, validation_metrics)
    return Trained(
        weights=weights,
        folder=work_dir,
        best_epoch=best_epoch,
        validation=validation_metrics,
        test=test_metrics,
        seconds=time.monotonic() - runner.start_time,
        ap_by_class=ap_by_class,
        notes=notes,
        required_config=required_config,
        initial_validation=get_initial_metrics(runner) or None,
    )


def train(
    config: ConfigSource | None = None,
    data: Paths | None = None,
    weights: str | os.PathLike | None = None,
    *,
    work_dir: str | os.PathLike | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    patience: int | None = None,
    size: int | None = None,
    tile: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    precision: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    crowds_as_objects: bool = False,
    logger: str | Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    began: float | None = None,
) -> Trained:
    """Train a model, and print its settings, its progress and a summary.

    Args:
        config: A path, or the name of a built-in config. By default, the model and augmentation of
            `weights`, with a built-in recipe.
        data: A directory of labeled images, or a list of them to concatenate. By default, the config's.
        weights: The weights to fine-tune, with a recipe that is chosen from the data. 'coco' means the
            config's published weights.
        work_dir: The directory for checkpoints, logs and the report. By default, the config's, or
            `work_dirs/` and the config's name.
        epochs: The number of epochs. The learning rate schedule is rescaled to it.
        minutes: A time limit, instead of `epochs`.
        patience: Stop after this many consecutive validations without an improvement.
        size: The long side that images are resized to, in pixels.
        tile: Train on square crops of this size in pixels, and validate and test in such tiles.
            `size` then defaults to it. By default, as `weights` were trained. 0 disables tiling.
        batch_size: The number of images per step on each device.
        lr: The base learning rate.
        precision: 'auto', 'bf16', 'fp16' or 'fp32'.
        device: A PyTorch device, such as 'cpu' or 'cuda:1'. By default, a GPU if there is one.
        seed: The random seed.
        resume: Continue the run in `work_dir`, with its saved settings unless they are overridden.
        crowds_as_objects: Ignore `iscrowd` in COCO files.
        logger: 'tensorboard', 'mlflow' or a list of both. They receive the hyperparameters, the
            curves, AP by class and example detections.
        options: Any other config values, by dotted key.
        began: The start of the time limit, as a value of `time.monotonic`. By default, this call.
    """
    start_time = began or time.monotonic()
    arguments = TrainingArguments(
        config,
        data,
        weights,
        work_dir=work_dir,
        epochs=epochs,
        minutes=minutes,
        patience=patience,
        size=size,
        tile=tile,
        batch_size=batch_size,
        lr=lr,
        precision=precision,
        device=device,
        seed=seed,
        resume=resume,
        crowds_as_objects=crowds_as_objects,
        logger=logger,
        options=options,
    )
    request = arguments.to_request()
    config_path = Path(request.config.filename or "run")
    runner = build_training_runner(request, start_time, quiet=True)
    runner.config_path = config_path if arguments.uses_resolved_config else None
    test_splits = _find_test_splits(runner.job.config)
    if "minutes" in runner.job.config.train_cfg:
        with suppress(InputError):  # The test reports this error later.
            runner.test_image_count = sum(len(split.load().images) for split in test_splits)
    progress = ProgressHook()
    if runner.rank == 0:
        if arguments.uses_resolved_config:
            print(f"The settings are those in {config_path}.")
        elif not config:
            print(f"The recipe is that of {config_path.stem}.")
        print(*runner.job.notes, f"The log is in {runner.log_dir}", sep="\n", flush=True)
        runner.register_hook(progress)
    with closing(progress):
        runner.train()

    result = _finish_run(runner, bool(test_splits))
    if runner.rank == 0:
        print(result)
    return result
