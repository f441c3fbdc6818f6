"""The order of the images in an epoch of tiles."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dist import get_dist_info, sync_random_seed
from torch.utils.data import Sampler

from ..structures.tiles import count_tiles_per_epoch
from .transforms.tiles import count_tiles_per_decode


@DATA_SAMPLERS.register_module()
class TileSampler(Sampler[int]):
    """Yields each image as many times as tiles fit in its area, for `LoadRandomTile` to crop.

    The tiles of one decode are `stride` samples apart. So they reach the same loader worker, which
    has them cached, and each batch still has tiles of different images.

    Args:
        dataset: The data set, which the runner passes.
        tile: The tiles' width and height, in pixels.
        stride: The batch size times the number of loader workers. A job sets it.
        shuffle: Whether each epoch has a new random order.
        seed: The random seed, which the runner passes.
    """

    def __init__(
        self,
        dataset: Any,
        tile: int,
        stride: int = 1,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        self.dataset = dataset
        self.stride = stride
        self.shuffle = shuffle
        self.seed = sync_random_seed() if seed is None else seed
        self.epoch = 0
        self.rank, self.world_size = get_dist_info()
        decodes = []  # The image index and the tile count of each.
        for index in range(len(dataset)):
            info = dataset.get_data_info(index)
            image_size = info["height"], info["width"]
            tile_count = count_tiles_per_epoch(image_size, tile)
            step = count_tiles_per_decode(image_size, tile)
            decodes += [(index, min(step, count)) for count in range(tile_count, 0, -step)]
        self._image_indices, self._tile_counts = np.array(decodes, int).reshape(-1, 2).T

    def __len__(self) -> int:
        return math.ceil(self._tile_counts.sum() / self.world_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self._image_indices))
        if self.shuffle:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order)
        indices = np.repeat(self._image_indices[order], self._tile_counts[order])
        # As in `DefaultSampler`, the first indices are repeated to give all ranks one length.
        rank_indices = np.resize(indices, (self.world_size, len(self)))[self.rank]
        strided_positions = np.argsort(np.arange(len(self)) % self.stride, kind="stable")
        interleaved = np.empty_like(rank_indices)
        interleaved[strided_positions] = rank_indices
        return iter(interleaved.tolist())
