"""The training runs of a leaderboard, and the files in each one's directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..jobs.work_dir import has_checkpoints
from .training_spec import Setting, format_setting

RUNS_DIRECTORY_NAME = "runs"


@dataclass(frozen=True)
class Run:
    """One seed of one setting of an entry.

    Attributes:
        name: The entry's name.
        arguments: The arguments of `detr_plugins.train`, except `seed`, `work_dir` and `resume`.
        accelerate: Whether an MMDetection model trains with this package's attention kernels.
        directory: The work directory. Equal runs of several entries share it.
        scored_validation_count: The number of its validation images that the leaderboard scores.
    """

    name: str
    setting: Setting
    seed: int
    arguments: dict[str, Any]
    accelerate: bool
    directory: Path
    scored_validation_count: int = 0

    def __str__(self) -> str:
        parts = repr(self.name), format_setting(self.setting), f"seed {self.seed}"
        return ", ".join(filter(None, parts))

    @property
    def result_path(self) -> Path:
        """The file that a run writes last. It marks the run as finished."""
        return self.directory / "run.json"

    @property
    def log_path(self) -> Path:
        return self.directory / "output.log"

    @property
    def is_finished(self) -> bool:
        return self.result_path.is_file()

    def get_status(self) -> str:
        if self.is_finished:
            return "finished"
        return "to resume" if has_checkpoints(self.directory) else "to run"

    def read_result(self) -> dict[str, Any]:
        return json.loads(self.result_path.read_bytes())
