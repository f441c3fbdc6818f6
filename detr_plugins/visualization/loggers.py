"""Experiment loggers: mmengine's visualization backends, extended to continue a resumed run."""

import os
import re
import time
import zlib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
from mmengine import Config
from mmengine.visualization import BaseVisBackend, TensorboardVisBackend
from mmengine.visualization.vis_backend import force_init_env

from ..errors import InputError, summarize_error

type Hyperparameters = Mapping[str, bool | int | float | str]
type RunStatus = Literal["FINISHED", "FAILED", "KILLED"]

_DEFAULT_EXPERIMENT_NAME = "detr-plugins"
_MAX_MLFLOW_KEY_LENGTH = 250


class TensorBoardLogger(TensorboardVisBackend):
    """Writes to `work_dir`/tensorboard. Events from `first_step` on replace the earlier ones."""

    def __init__(self, work_dir: Path, first_step: int, state: dict) -> None:
        super().__init__(str(work_dir / "tensorboard"))
        self._first_step = first_step

    def _init_env(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._tensorboard = SummaryWriter(self._save_dir, purge_step=self._first_step)

    @force_init_env
    def add_hyperparameters(self, values: Hyperparameters) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        # `add_hparams` would create a second run, without the curves.
        summary = hparams_pb(dict(values), trial_id=str(Path(self._save_dir).parent))
        self.experiment.file_writer.add_summary(summary, self._first_step)

    def finish_run(self, status: RunStatus) -> None:
        self.close()


def _require_modules(logger_name: str, *module_names: str) -> None:
    if missing := " ".join(name for name in module_names if find_spec(name) is None):
        raise InputError(
            f"logger={logger_name} needs a missing library. Run: pip install {missing}"
        )


def _to_mlflow_key(name: str) -> str:
    """Replace what MLflow rejects in a key. A checksum keeps the keys of different names distinct."""
    key = re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", name)
    if key == name and len(key) <= _MAX_MLFLOW_KEY_LENGTH:
        return name
    return f"{key[: _MAX_MLFLOW_KEY_LENGTH - 9]}_{zlib.crc32(name.encode()):08x}"


def disable_mlflow_telemetry() -> None:
    """Set the variable that MLflow reads on import and for each event, unless the user has set it."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


class MLflowLogger(BaseVisBackend):
    """Writes to the user's tracking URI, or else to a database in `work_dir`/mlflow.

    It continues the run that `state` names, and stores a new run's ID there. mmengine's
    `MLflowVisBackend` cannot continue a run, and changes the process's active run and tracking URI.
    """

    def __init__(self, work_dir: Path, first_step: int, state: dict) -> None:
        super().__init__(str(work_dir / "mlflow"))
        self._run_name = work_dir.name
        self._state = state

    def _init_env(self) -> None:
        disable_mlflow_telemetry()
        import mlflow
        from mlflow.utils.file_utils import path_to_local_sqlite_uri

        tracking_uri = None
        artifact_location = None
        if not mlflow.is_tracking_uri_set():
            _require_modules("mlflow", "sqlalchemy", "alembic")  # mlflow-skinny lacks them.
            tracking_uri = path_to_local_sqlite_uri(Path(self._save_dir, "mlflow.db"))
            artifact_location = Path(self._save_dir, "artifacts").as_uri()
        try:
            self._client = mlflow.MlflowClient(tracking_uri)
            self._run_id = self._resume_run() or self._create_run(artifact_location)
        except mlflow.MlflowException as error:
            raise InputError(
                f"logger=mlflow cannot start a run: {summarize_error(error)}"
            ) from error
        self._state["mlflow_run_id"] = self._run_id

    def _resume_run(self) -> str | None:
        """Return the saved run ID, or None if the store does not have that run."""
        from mlflow import MlflowException

        run_id = self._state.get("mlflow_run_id")
        try:
            if run_id is None or self._client.get_run(run_id).info.lifecycle_stage != "active":
                return None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        self._client.update_run(run_id, status="RUNNING")
        return run_id

    def _create_run(self, artifact_location: str | None) -> str:
        from mlflow import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_EXPERIMENT_NAME)
        try:
            experiment_id = self._client.create_experiment(name, artifact_location)
        except MlflowException:  # It exists, or a concurrent run has just created it.
            if (experiment := self._client.get_experiment_by_name(name)) is None:
                raise
            experiment_id = experiment.experiment_id
        return self._client.create_run(experiment_id, run_name=self._run_name).info.run_id

    @property
    @force_init_env
    def experiment(self) -> Any:
        """The `MlflowClient`."""
        return self._client

    @force_init_env
    def add_config(self, config: Config, **_: Any) -> None:
        self._client.log_text(self._run_id, config.pretty_text, "config.py")

    @force_init_env
    def add_hyperparameters(self, values: Hyperparameters) -> None:
        """Log `values`. Parameters are immutable, so one that a resume changes becomes a tag."""
        from mlflow.entities import Param, RunTag

        logged = self._client.get_run(self._run_id).data.params
        texts = {_to_mlflow_key(name): str(value) for name, value in values.items()}
        params = [Param(key, text) for key, text in texts.items() if key not in logged]
        tags = [
            RunTag(f"resumed.{key}", text)
            for key, text in texts.items()
            if logged.get(key, text) != text
        ]
        self._client.log_batch(self._run_id, params=params, tags=tags)

    @force_init_env
    def add_scalars(self, scalar_dict: dict, step: int = 0, *_: Any, **__: Any) -> None:
        from mlflow.entities import Metric

        timestamp_ms = time.time_ns() // 1_000_000
        metrics = [
            Metric(_to_mlflow_key(name), value, timestamp_ms, step)
            for name, value in scalar_dict.items()
        ]
        self._client.log_batch(self._run_id, metrics)

    @force_init_env
    def add_image(self, name: str, image: np.ndarray, step: int = 0, **_: Any) -> None:
        self._client.log_image(self._run_id, image, key=name, step=step)

    def finish_run(self, status: RunStatus) -> None:
        if self._env_initialized:
            self._client.set_terminated(self._run_id, status)


type ExperimentLogger = TensorBoardLogger | MLflowLogger
_LOGGER_TYPES: dict[str, type[ExperimentLogger]] = {
    "tensorboard": TensorBoardLogger,
    "mlflow": MLflowLogger,
}


def get_logger_types(config: Mapping[str, Any]) -> list[type[ExperimentLogger]]:
    """Return the loggers that the config's `logger` names. Raise `InputError` if one is unavailable."""
    value = config.get("logger") or []
    logger_types = []
    for name in value if isinstance(value, (list, tuple)) else [value]:
        if not isinstance(name, str) or name not in _LOGGER_TYPES:
            raise InputError(f"logger={name!r} is not supported. Use any of {list(_LOGGER_TYPES)}.")
        _require_modules(name, name)
        logger_types.append(_LOGGER_TYPES[name])
    return list(dict.fromkeys(logger_types))
