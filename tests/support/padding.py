"""Padded over real pixels in the batches of the papers' recipe and of fine-tuning, on a GPU's grids."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from unittest.mock import patch

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from torch import Tensor

from detr_plugins.acceleration.buckets import ShapeBuckets
from detr_plugins.acceleration.execution_plan import LONG_RUN_GRID
from detr_plugins.configuration.configs import load_config
from detr_plugins.jobs.finetuning import choose_padding_grid
from detr_plugins.jobs.finetuning_resize import make_resize_augmentation

COCO_SIZES = (
    [(480, 640)] * 5
    + [(427, 640)] * 6
    + [(640, 480), (640, 427), (640, 427), (375, 500), (612, 612), (360, 640)]
)


def augmented_batches(
    step: dict, sizes: Sequence[tuple[int, int]], batch: int, images: int
) -> list[dict]:
    """Without pixels. As by `AspectRatioBatchSampler`, wide and tall originals are apart."""
    random, transform = np.random.default_rng(0), Compose([step])
    np.random.seed(0)
    waiting: dict[bool, list[Tensor]] = defaultdict(list)
    batches = []
    with patch(
        "mmcv.imresize",
        lambda image, size, **_: (np.broadcast_to(np.uint8(0), (*size[::-1], 3)), 1.0, 1.0),
    ):
        for height, width in random.choice(np.array(sizes), images):
            shape = transform({"img": np.broadcast_to(np.uint8(0), (height, width, 3))})[
                "img"
            ].shape
            own = waiting[width < height]
            own.append(torch.empty(3, *shape[:2], device="meta"))
            if len(own) == batch:
                batches.append(
                    {"inputs": waiting.pop(width < height), "data_samples": [None] * batch}
                )
    return batches


def padding_of(batches: Iterable[dict], grid: int) -> tuple[float, int]:
    """Padded over real pixels, and the number of sizes that would be recorded."""
    buckets, padded, real, sizes = ShapeBuckets(grid, uses_graphs=True), 0, 0, set()
    for batch in batches:
        size = buckets.choose_padded_size(batch["inputs"], 1)
        sizes.add(size)
        padded += math.prod(size) * len(batch["inputs"])
        real += sum(image[0].numel() for image in batch["inputs"])
    return padded / real, len(sizes)


def cases(images: int) -> Iterator[tuple[str, list[dict], int]]:
    """Each one's name, batches and grid."""
    init_default_scope("mmdet")
    (recipe,) = load_config("deformable_detr_r50").fine_tuning.replaces
    for batch in (2, 8):
        yield (
            f"The papers' recipe, batch {batch}",
            augmented_batches(recipe, COCO_SIZES, batch, images),
            LONG_RUN_GRID,
        )
    for name, sizes in (("one shape", [(480, 640)]), ("COCO's shapes", COCO_SIZES)):
        yield (
            f"Fine-tuning at 800×608 on {name}, batch 8",
            augmented_batches(make_resize_augmentation(800, 608), sizes, 8, images),
            choose_padding_grid(sizes),
        )
