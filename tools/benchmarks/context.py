"""The settings that every benchmark function receives, and the type of its results."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from detr_plugins.ops.devices import choose_device

from .machine_lock import lock_machine

DEVICE = choose_device()
ON_GPU = DEVICE.type == "cuda"
COCO_INPUT_SIZE = (800, 1333)
HEADLINE_CONFIG = "deformable_detr_r50"


class Measurement(NamedTuple):
    row: str
    contender: str
    value: float
    unit: str


class BenchmarkContext(NamedTuple):
    scratch_directory: Path
    is_smoke_test: bool = False  # Use tiny models and images.
    profile: bool = False
    data: Path | None = None  # A directory of real images.
    short_data: Path | None = None
    trained: Sequence[str] = ()  # A checkpoint and an image, for trained sampling offsets.

    def scale_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return (max(size[0] // 12, 64), max(size[1] // 12, 64)) if self.is_smoke_test else size

    def lock_machine(self, exclusive: bool) -> AbstractContextManager:
        return lock_machine(self.scratch_directory, exclusive)
