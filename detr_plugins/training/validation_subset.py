"""Validation on a fixed random subset, for runs whose time limit does not cover all images."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import broadcast_object_list
from mmengine.runner import Runner

_IMAGE_LIMIT = "validation_image_limit"  # In the message hub, which checkpoints store.
MIN_VALIDATION_IMAGES = 10


class ValidationTimeoutError(Exception):
    """An optional validation has used its time before it had enough images for a subset."""


def _is_past_deadline(deadline: float) -> bool:
    decision = [time.monotonic() >= deadline]
    broadcast_object_list(decision)  # All ranks must stop after the same batch.
    return decision[0]


def _has_objects(batch: dict) -> bool:
    """Return whether any sample has a label. Other data sets' samples are assumed to have one."""
    samples = batch["data_samples"]
    return any("truth" not in sample or len(sample.truth.labels) for sample in samples)


class _SubsetLoader:
    """A validation loader that stops after the run's image limit, or sets that limit by time."""

    def __init__(
        self,
        runner: Runner,
        max_seconds: float = math.inf,
        deadline: float = math.inf,
        is_optional: bool = False,
    ) -> None:
        loader = runner.val_dataloader
        vars(self).update(
            loader=loader,
            runner=runner,
            max_seconds=max_seconds,
            deadline=deadline,
            is_optional=is_optional,
        )
        # Data sets are often sorted by class or by video. Every validation uses the same order.
        loader.batch_sampler.sampler = DefaultSampler(loader.dataset, shuffle=True, seed=0)

    def __iter__(self) -> Iterator[Any]:
        hub = self.runner.message_hub
        image_limit = hub.get_info(_IMAGE_LIMIT)
        has_objects = False  # Without any, every score would be equal.
        for batch_count, batch in enumerate(self.loader, 1):
            has_objects = has_objects or _has_objects(batch)
            yield batch
            if batch_count == 1:  # It includes one-off costs, such as capturing a CUDA graph.
                deadline = min(time.monotonic() + self.max_seconds, self.deadline)
            image_count = batch_count * self._images_per_batch
            if image_count >= len(self.loader.dataset):
                continue
            can_stop = image_limit is None and image_count >= MIN_VALIDATION_IMAGES
            if can_stop and _is_past_deadline(deadline if has_objects else math.inf):
                image_limit = image_count
            if image_limit is None and self.is_optional:
                has_subset = can_stop and has_objects
                if _is_past_deadline(math.inf if has_subset else deadline):
                    raise ValidationTimeoutError
            if image_limit is not None and image_count >= image_limit:
                break
        hub.update_info(_IMAGE_LIMIT, image_limit or math.inf)
        if subset := describe_subset(self.runner):
            self.runner.logger.info(f"The scores below are on {subset}, to keep the time limit.")

    @property
    def _images_per_batch(self) -> int:
        return self.loader.batch_sampler.batch_size * self.runner.world_size

    def __len__(self) -> int:
        return math.ceil(count_validation_images(self.runner) / self._images_per_batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)


def can_choose_subset(runner: Runner) -> bool:
    """Return whether no earlier score exists, which a score on other images would be compared with."""
    keys = runner.message_hub.runtime_info
    return _IMAGE_LIMIT not in keys and not any(key.startswith("best_score") for key in keys)


def choose_subset(runner: Runner, max_seconds: float, deadline: float) -> None:
    """Stop the next validation after `max_seconds` or at `deadline`, and keep to its images."""
    runner.val_loop.dataloader = _SubsetLoader(runner, max_seconds, deadline)


@contextmanager
def try_choosing_subset(runner: Runner, max_seconds: float) -> Iterator[None]:
    """As `choose_subset`, but raise `ValidationTimeoutError` if `max_seconds` cover too few images."""
    loader = runner.val_dataloader
    runner.val_loop.dataloader = _SubsetLoader(runner, max_seconds, is_optional=True)
    try:
        yield
    except ValidationTimeoutError:
        runner.val_loop.dataloader = loader
        raise


def restore_subset(runner: Runner) -> None:
    """Validate a resumed run on the subset that it chose, if it chose one."""
    if (
        runner.val_loop is not None
        and runner.message_hub.get_info(_IMAGE_LIMIT, math.inf) < math.inf
    ):
        runner.val_loop.dataloader = _SubsetLoader(runner)


def count_validation_images(runner: Runner) -> int:
    image_limit = runner.message_hub.get_info(_IMAGE_LIMIT, math.inf)
    return min(len(runner.val_dataloader.dataset), image_limit)


def describe_subset(runner: Runner) -> str | None:
    """Return a phrase such as '40 of 656 validation images', or None if all images are used."""
    if runner.val_loop is None:
        return None
    image_count = count_validation_images(runner)
    total = len(runner.val_dataloader.dataset)
    return f"{image_count} of {total} validation images" if image_count < total else None
