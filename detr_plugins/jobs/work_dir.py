"""A run's work directory: its checkpoints, its lock and its resolved config."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine import Config

from ..errors import InputError
from ..outputs import (
    CONFIG_MARKER,
    OutputType,
    can_write,
    check_output,
    is_package_output,
    remove_temporary_files,
    write_text,
)

BEST_CHECKPOINT_NAME = "best.pth"
LOCK_TIMEOUT_SECONDS = 6  # A killed run's loader workers hold its lock for up to 5 seconds.


def find_latest_checkpoint(work_dir: Path) -> Path | None:
    """Return the newest checkpoint, even if the run was killed before it wrote mmengine's pointer to it."""
    paths = [*work_dir.glob("epoch_*.pth"), *work_dir.glob("iter_*.pth")]
    pointer = work_dir / "last_checkpoint"
    if not paths and pointer.is_file():  # The hook has a custom `filename_tmpl`.
        target = work_dir / Path(pointer.read_text().strip()).name
        return target if target.is_file() else None
    return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)


def has_checkpoints(work_dir: Path) -> bool:
    """Return whether a checkpoint exists under any name that a run might write."""
    return find_latest_checkpoint(work_dir) is not None or any(work_dir.glob("best*.pth"))


def find_unused_work_dir(work_dir: Path) -> Path:
    candidates = (Path(f"{work_dir.resolve()}_{number}") for number in count(2))
    return next(candidate for candidate in candidates if not has_checkpoints(candidate))


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Hold a file lock on rank 0. The operating system releases it even if the process is killed."""
    if int(os.environ.get("RANK", 0)):
        yield
        return
    check_output(work_dir / ".lock", OutputType.LOCK, option="--work-dir")
    work_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work_dir / ".lock").acquire(LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise InputError(f"Another run is using {work_dir}. Choose another --work-dir.") from None
    with lock:
        remove_temporary_files(work_dir)
        yield


def choose_resolved_config_path(config: Config) -> Path:
    """Return a path with the config's file name, unless an input or a user's file has it."""
    source = Path(config.filename or "config.py")
    for suffix in chain(["", "_resolved"], (f"_resolved_{number}" for number in count(2))):
        path = Path(config.work_dir, f"{source.stem}{suffix}.py")
        is_input = path.exists() and source.exists() and path.samefile(source)
        if can_write(path, OutputType.RESOLVED_CONFIG) and not is_input:
            break
    return path


def write_resolved_config(config: Config, path: Path) -> None:
    text = CONFIG_MARKER + Config(config.to_dict()).pretty_text
    write_text(path, text, OutputType.RESOLVED_CONFIG)


def find_resolved_config(work_dir: Path) -> Path:
    """Return the resolved config of the run that last trained in `work_dir`."""
    paths = [
        path
        for path in work_dir.glob("*.py")
        if is_package_output(path, OutputType.RESOLVED_CONFIG)
    ]
    if not paths:
        raise InputError(
            f"Cannot resume: {work_dir} has no resolved config. "
            "Check --work-dir, or give the run's config as well."
        )
    return max(paths, key=lambda path: path.stat().st_mtime_ns)
