"""Switching strong augmentation off in the first and the last epochs of a run."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmdet.datasets import MultiImageMixDataset
from mmdet.registry import HOOKS, TRANSFORMS
from mmengine.dataset import pseudo_collate
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checkpoints.loading import load_weights
from ..checkpoints.reading import read_checkpoint
from ..compat.distributed import unwrap_model
from ..data.shared_memory_collate import SharedMemoryCollate
from ..data.transforms.augmentations import TorchvisionTransform, resizing_collate
from ..data.transforms.lazy_pipeline import TRANSFORM_REPLACEMENTS
from ..errors import InputError
from ..jobs.work_dir import BEST_CHECKPOINT_NAME
from .history import get_main_metric_history
from .timed_loop import get_completed_epochs

# `RandomAffine` crops a mosaic to its final size, so both stop together, as in MMDetection's YOLOX.
_MIXING_TRANSFORMS = (
    "Mosaic",
    "CachedMosaic",
    "RandomAffine",
    "MixUp",
    "CachedMixUp",
    "CopyPaste",
    "GridMosaic",
    "BlendMixUp",
)
STRONG_AUGMENTATION = ("TorchvisionTransform", *_MIXING_TRANSFORMS)
_PIPELINE_ATTRIBUTES = {"pipeline", "pipeline_types"}


def _walk_datasets(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and every data set that it wraps."""
    yield dataset
    for child in [getattr(dataset, "dataset", None), *getattr(dataset, "datasets", ())]:
        if child is not None:
            yield from _walk_datasets(child)


def _remove_transforms(pipeline: Any, types: tuple[type, ...]) -> list[Any]:
    """Remove the transforms of `types` from a list or a wrapper, recursively, and return them."""
    if not isinstance(pipeline, list):
        return _remove_transforms(getattr(pipeline, "transforms", []), types)
    removed = [transform for transform in pipeline if isinstance(transform, types)]
    pipeline[:] = [transform for transform in pipeline if not isinstance(transform, types)]
    for transform in pipeline:
        removed += _remove_transforms(transform, types)
    return removed


def _remove_from_dataset(dataset: Any, types: tuple[type, ...]) -> list[Any]:
    if isinstance(dataset, MultiImageMixDataset):  # It has a parallel list of transform names.
        pairs = zip(dataset.pipeline_types, dataset.pipeline, strict=True)
        dataset.pipeline_types = [
            name for name, transform in pairs if not isinstance(transform, types)
        ]
    return _remove_transforms(getattr(dataset, "pipeline", []), types)


def _get_transform_name(transform: Any) -> str:
    """Return the name in the config. The lazy subclasses of MMDetection's transforms are not registered."""
    if isinstance(transform, TorchvisionTransform):
        return transform.name
    return next(
        cls.__name__
        for cls in type(transform).__mro__
        if cls not in TRANSFORM_REPLACEMENTS.values()
    )


def _restart_workers(loader: Any) -> None:
    """Discard persistent workers, which hold a copy of the old pipeline."""
    loader._iterator = None


def _remove_from_loader(loader: Any, types: tuple[type, ...]) -> list[str]:
    """Remove the transforms of `types` from all of the loader's data sets, and return their names."""
    names = [
        _get_transform_name(transform)
        for dataset in _walk_datasets(loader.dataset)
        for transform in _remove_from_dataset(dataset, types)
    ]
    if names:
        _restart_workers(loader)
    return list(dict.fromkeys(names))


def _disable_batch_resizing(loader: Any) -> bool:
    """Return whether the loader resized its batches. Any other `collate_fn` is the user's, and stays."""
    owner = loader.collate_fn if isinstance(loader.collate_fn, SharedMemoryCollate) else loader
    was_resizing = getattr(owner.collate_fn, "func", owner.collate_fn) is resizing_collate
    if was_resizing:
        owner.collate_fn = pseudo_collate
    return was_resizing


def _load_best_weights(runner: Runner, epoch: int) -> None:
    """Load `best.pth` on all ranks, if every later epoch up to `epoch` has been validated."""
    model = unwrap_model(runner.model)
    path = Path(runner.work_dir, BEST_CHECKPOINT_NAME)
    if runner.rank == 0 and path.is_file():
        checkpoint = read_checkpoint(path)
        scores_by_epoch = dict(get_main_metric_history(runner))
        later_epochs = range(checkpoint.meta["epoch"] + 1, epoch + 1)
        if all(later_epoch in scores_by_epoch for later_epoch in later_epochs):
            load_weights(model, checkpoint)
    for tensor in model.state_dict().values():
        broadcast(tensor)


@HOOKS.register_module()
class ClosingEpochsHook(Hook):
    """Disables strong augmentation and batch resizing in the last epochs.

    Args:
        start: The fraction of `max_epochs` after which the last epochs begin.
        from_best: Begin them from the best weights so far, as D-FINE does, if every epoch since
            those has been validated.
        drop: The types of the transforms to disable.
        opening: The fraction of `max_epochs` at the start in which those are disabled too, as in DEIM.
        mixing_until: The fraction of `max_epochs` after which mosaic and mix-up are disabled, if
            that is before `start`.
    """

    def __init__(
        self,
        start: float,
        from_best: bool = False,
        drop: Sequence[str] = STRONG_AUGMENTATION,
        opening: float = 0,
        mixing_until: float = 1,
    ) -> None:
        names = [drop] if isinstance(drop, str) else drop
        if unknown_names := [name for name in names if TRANSFORMS.get(name) is None]:
            raise InputError(
                f"ClosingEpochsHook's drop has unregistered transforms: {unknown_names}."
            )
        self.drop = tuple(TRANSFORMS.get(name) for name in names)
        self.start = start
        self.from_best = from_best
        self.opening = opening
        self.mixing_until = mixing_until
        self._is_closing = False
        self._saved_pipelines: list[tuple[Any, dict]] = []  # Data sets and their attributes.

    def _suspend_augmentation(self, loader: Any) -> None:
        for dataset in _walk_datasets(loader.dataset):
            names = vars(dataset).keys() & _PIPELINE_ATTRIBUTES
            attributes = {name: vars(dataset)[name] for name in names}
            self._saved_pipelines.append((dataset, deepcopy(attributes)))
        _remove_from_loader(loader, self.drop)

    def _restore_augmentation(self, loader: Any) -> None:
        while self._saved_pipelines:
            dataset, attributes = self._saved_pipelines.pop()
            vars(dataset).update(attributes)
        _restart_workers(loader)

    def _update_earlier_stages(self, runner: Runner) -> None:
        """Apply `opening` and `mixing_until`."""
        loader = runner.train_loop.dataloader
        is_opening = runner.epoch < round(min(self.opening, self.start) * runner.max_epochs)
        if is_opening and not self._saved_pipelines:
            self._suspend_augmentation(loader)
            runner.logger.info("The opening epochs run without strong augmentation.")
        elif self._saved_pipelines and not is_opening:
            self._restore_augmentation(loader)
            runner.logger.info("The opening epochs are over.")
        if runner.epoch >= round(self.mixing_until * runner.max_epochs):
            mixing_types = tuple(map(TRANSFORMS.get, _MIXING_TRANSFORMS))
            if removed_names := _remove_from_loader(loader, mixing_types):
                runner.logger.info(f"Training continues without {', '.join(removed_names)}.")

    def _disable_augmentation(self, loader: Any) -> str:
        """Return a line for the log that names what was disabled."""
        removed_names = _remove_from_loader(loader, self.drop)
        if _disable_batch_resizing(loader):
            removed_names.append("batch resizing")
        _restart_workers(loader)
        if not removed_names:
            return "The closing epochs begin. There was no augmentation to drop."
        return f"The closing epochs begin, without {', '.join(removed_names)}."

    def before_train_epoch(self, runner: Runner) -> None:
        if self._is_closing:
            return
        self._update_earlier_stages(runner)
        first_closing_epoch = round(self.start * runner.max_epochs)
        if runner.epoch < first_closing_epoch:
            return
        self._is_closing = True
        runner.logger.info(self._disable_augmentation(runner.train_loop.dataloader))
        # A run that resumes at a later point keeps its weights.
        if self.from_best and get_completed_epochs(runner) == first_closing_epoch:
            _load_best_weights(runner, first_closing_epoch)
