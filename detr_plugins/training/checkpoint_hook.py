"""Saving checkpoints so that a complete one exists whenever the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import is_main_process
from mmengine.fileio.backends import LocalBackend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ..checkpoints.checkpoint_metadata import FORMAT_VERSION, METADATA_KEY
from ..compat.safe_globals import load_weights_only
from ..errors import InputError
from ..jobs.work_dir import BEST_CHECKPOINT_NAME, has_checkpoints
from ..outputs import OutputType, atomic_write, check_output, remove_output
from .timed_loop import is_timed


class _DeferredRemovalBackend(LocalBackend):
    def __init__(self) -> None:
        self.pending_paths: list[str] = []

    def remove(self, filepath: str) -> None:
        self.pending_paths.append(filepath)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """mmengine's `CheckpointHook`, with its arguments, that deletes old files only after a complete save.

    It also links the best checkpoint to `best.pth`.
    """

    file_backend: Any
    last_ckpt: str | None
    by_epoch: bool
    filename_tmpl: str
    _epoch_interval: int | None = None  # In a timed run, `interval` if it counts epochs.

    def _get_best_path(self) -> str | None:
        """Return mmengine's `best_ckpt_path`, which exists only if `save_best` names one metric."""
        return getattr(self, "best_ckpt_path", None)

    @contextmanager
    def _defer_removals(self) -> Iterator[None]:
        backend = self.file_backend
        if type(backend) is not LocalBackend:  # Remote storage, or a nested call.
            yield
            return
        deferring_backend = _DeferredRemovalBackend()
        self.file_backend = deferring_backend
        try:
            yield
        finally:
            self.file_backend = backend
        current_paths = {self.last_ckpt, self._get_best_path()}
        for path in set(deferring_backend.pending_paths) - current_paths:
            remove_output(Path(path), OutputType.CHECKPOINT)

    def _use_iteration_names(self) -> None:
        """Name checkpoints `iter_N.pth`, because a timed run also saves them inside an epoch."""
        self._epoch_interval = self.interval
        self.by_epoch = False
        self.filename_tmpl = self.filename_tmpl.replace("epoch", "iter")

    def before_train(self, runner: Runner) -> None:
        if self.by_epoch and is_timed(runner):
            self._use_iteration_names()
        if self.save_last or self.interval > 0:
            pointer = Path(runner.work_dir, "last_checkpoint")
            check_output(pointer, OutputType.CHECKPOINT_POINTER, option="--work-dir")
        best_link = Path(runner.work_dir, BEST_CHECKPOINT_NAME)
        check_output(best_link, OutputType.CHECKPOINT, option="--work-dir")
        # The best checkpoint may be newer than the one that was resumed.
        if runner._resume and best_link.is_file():
            saved_info = load_weights_only(best_link).get("message_hub", {}).get("runtime_info", {})
            best_info = {key: value for key, value in saved_info.items() if key.startswith("best_")}
            runner.message_hub.update_info_dict(best_info)
        super().before_train(runner)
        has_custom_out_dir = self.out_dir != runner.work_dir
        if has_custom_out_dir and not runner._resume and has_checkpoints(Path(self.out_dir)):
            raise InputError(f"{self.out_dir} holds checkpoints. Choose another out_dir.")
        best_path = self._get_best_path()
        # A file in another directory belongs to another run, and must not be removed.
        if best_path and Path(best_path).parent != Path(self.out_dir):
            self.best_ckpt_path = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Mark what mmengine's `Runner` saves, so that this hook may replace and remove it."""
        checkpoint["meta"].setdefault(METADATA_KEY, {"format_version": FORMAT_VERSION})

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self._epoch_interval is None:
            super().after_train_iter(runner, *args, **kwargs)

    def after_train_segment(self, runner: Runner) -> None:
        """Save in a timed run: before each validation, every `interval` epochs, and at the end."""
        loop = runner.train_loop
        is_due = self.save_last and loop.progress == 1
        if self._epoch_interval is not None and self._epoch_interval > 0:
            is_due = is_due or loop.should_validate or runner.epoch % self._epoch_interval == 0
        if is_due:
            runner.logger.info(f"Saving checkpoint at {runner.iter} iterations")
            meta = {"epoch": runner.epoch, "iter": runner.iter}
            self._save_checkpoint_with_step(runner, runner.iter, meta=meta)

    def _save_checkpoint_with_step(self, *args: Any, **kwargs: Any) -> None:
        with self._defer_removals():
            super()._save_checkpoint_with_step(*args, **kwargs)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        # mmengine saves `last_ckpt` again, to record the best score. That is valid only for this step's.
        last_path = self.last_ckpt
        step = runner.epoch if self.by_epoch else runner.iter
        if last_path and Path(last_path).name != self.filename_tmpl.format(step):
            self.last_ckpt = None
        previous_best_path = self._get_best_path()
        with self._defer_removals():
            super()._save_best_checkpoint(runner, metrics)
        self.last_ckpt = last_path
        best_path = self._get_best_path()
        is_new_best = best_path != previous_best_path
        if best_path and is_new_best and is_main_process() and os.path.isfile(best_path):
            _link_checkpoint(Path(best_path), Path(self.out_dir, BEST_CHECKPOINT_NAME))


def _link_checkpoint(source: Path, destination: Path) -> None:
    with atomic_write(destination, OutputType.CHECKPOINT) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(source, temporary_path)
