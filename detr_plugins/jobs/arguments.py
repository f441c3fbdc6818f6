"""Converting the arguments of `detr_plugins.train` to a request."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine import Config

from ..checkpoints.config_inference import build_training_config
from ..checkpoints.reading import CheckpointReader
from ..configuration.configs import ConfigSource, load_config
from ..configuration.datasets import as_data_root
from ..configuration.mmdet_configs import adapt_to_detection_job
from ..errors import InputError
from ..files import Paths
from ..validation import check_positive
from ..visualization.loggers import get_logger_types
from .request import Recipe, Request
from .work_dir import find_resolved_config


@dataclass(frozen=True)
class TrainingArguments:
    """The parameters of `detr_plugins.train`, which documents them.

    `resolve_training_job(arguments.to_request())` validates them with the data and the weights,
    and starts no run.
    """

    config: ConfigSource | None = None
    data: Paths | None = None
    weights: str | os.PathLike | None = None
    work_dir: str | os.PathLike | None = None
    epochs: int | None = None
    minutes: float | None = None
    patience: int | None = None
    size: int | None = None
    tile: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    precision: str | None = None
    device: str | None = None
    seed: int | None = None
    resume: bool = False
    crowds_as_objects: bool = False
    logger: str | Sequence[str] | None = None
    options: Mapping[str, Any] | None = None

    @property
    def uses_resolved_config(self) -> bool:
        """Whether the config is the resolved one in `work_dir`."""
        return self.resume and self.config is None and self.weights is None

    def _load_config(self, reader: CheckpointReader) -> Config:
        if self.uses_resolved_config:
            if self.work_dir is None:
                raise InputError("To resume, give the run's --work-dir, or its config.")
            return load_config(find_resolved_config(Path(self.work_dir)))
        if self.config:
            return load_config(self.config)
        if self.weights is None:
            raise InputError("Give a config, weights, or both.")
        return build_training_config(reader.read(self.weights))

    def _get_recipe(self) -> Recipe:
        return Recipe(
            fine_tune=bool(self.weights),
            epochs=self.epochs,
            minutes=self.minutes,
            size=self.size,
            tile=self.tile,
            patience=self.patience,
        )

    def _get_config_values(self) -> dict[str, Any]:
        """Return the arguments that each stand for one key of the config."""
        values = {
            "data_root": None if self.data is None else as_data_root(self.data),
            "crowds_as_objects": self.crowds_as_objects or None,
            "load_from": self.weights and os.fspath(self.weights),
            "train_dataloader.batch_size": self.batch_size,
            "optim_wrapper.optimizer.lr": self.lr,
            "precision": self.precision,
            "device": self.device,
            "randomness.seed": self.seed,
            "logger": self.logger,
        }
        return {key: value for key, value in values.items() if value is not None}

    def _set_launch_values(self, config: Config) -> None:
        """Set what MMDetection's train.py sets from its flags. These are not overrides."""
        default_work_dir = f"work_dirs/{Path(config.filename or 'run').stem}"
        config.work_dir = os.fspath(self.work_dir or config.get("work_dir") or default_work_dir)
        if self.resume:
            config.update(resume=True, load_from=None)
        if "WORLD_SIZE" in os.environ:  # torchrun sets it.
            config.launcher = "pytorch"
        elif self.uses_resolved_config:
            config.launcher = "none"

    def to_request(self) -> Request:
        if self.lr is not None:
            check_positive("lr", self.lr)
        reader = CheckpointReader()
        config = self._load_config(reader)
        if config.get("runner_type") != "DetectionJob":
            config = adapt_to_detection_job(config)
        request = Request.from_config(config).with_recipe(self._get_recipe())
        request = request.with_overrides({**self._get_config_values(), **(self.options or {})})
        get_logger_types(request.config)  # A missing library is reported before the data is read.
        self._set_launch_values(request.config)
        continues_earlier_run = self.config is None or request.has_resolved_config
        allows_new_work_dir = self.work_dir is None and continues_earlier_run
        return replace(request, allows_new_work_dir=allows_new_work_dir, reader=reader)
