"""Regrouping augmented images into batches of similar size, to minimize padding."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch import Tensor

MAX_POOL_BATCHES = 32
MAX_POOL_IMAGES = 192  # Full-size images pop_batch 3 MB each.


def _select_batch_indices(sizes: np.ndarray, batch_size: int) -> list[int]:
    """Return index 0, and those of the (n, 2) heights and widths that add the least padding to it."""
    indices = [0]
    padded_size = sizes[0]
    areas = sizes.prod(1)
    while len(indices) < batch_size:
        padding = (len(indices) + 1.0) * np.maximum(sizes, padded_size).prod(1) - areas
        padding[indices] = np.inf
        indices.append(int(padding.argmin()))
        padded_size = np.maximum(padded_size, sizes[indices[-1]])
    return indices


def regroup_batches(batches: Iterable[dict]) -> Iterator[dict]:
    """Yield every image once and unchanged, in the same number of batches with the same sizes.

    Each batch starts with the oldest image in the pool, which bounds the delay of any image.
    """
    pool: list[tuple[Tensor, Any]] = []
    batch_sizes: deque[int] = deque()

    def pop_batch() -> dict:
        image_sizes = np.array([image.shape[1:] for image, _ in pool])
        indices = _select_batch_indices(image_sizes, batch_sizes.popleft())
        images, samples = zip(*[pool.pop(index) for index in sorted(indices)[::-1]], strict=True)
        return {"inputs": list(images[::-1]), "data_samples": list(samples[::-1])}

    for batch in batches:
        pool += zip(batch["inputs"], batch["data_samples"], strict=True)
        batch_sizes.append(len(batch["inputs"]))
        if len(batch_sizes) >= MAX_POOL_BATCHES or len(pool) >= MAX_POOL_IMAGES:
            yield pop_batch()
    while batch_sizes:
        yield pop_batch()


class _GroupedLoader:
    def __init__(self, loader: Any) -> None:
        vars(self)["loader"] = loader

    def __iter__(self) -> Iterator[dict]:
        return regroup_batches(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Forward the assignment, because hooks that switch pipelines set `_iterator` to restart workers."""
        setattr(self.loader, name, value)


@HOOKS.register_module()
class ShapeGroupingHook(Hook):
    """Regroups an epoch's augmented images into batches of similar shape."""

    def before_train(self, runner: Runner) -> None:
        if isinstance(runner.train_loop, EpochBasedTrainLoop):
            runner.train_loop.dataloader = _GroupedLoader(runner.train_loop.dataloader)

    def after_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        loop.dataloader = getattr(loop.dataloader, "loader", loop.dataloader)
