"""Rounding a batch's image size and target count up, so that few CUDA graphs serve all batches."""

import math
from collections.abc import Sequence

from torch import Tensor

from .preprocessing import round_up_size

MAX_EXACT_SIZES = 2  # Data with no more sizes than this is not padded any further.
SIZES_PER_GRID = 256  # After this many, new sizes use a grid twice as coarse, which has far fewer.
MIN_SLOT_COUNT = 16
COCO_SLOT_COUNT = 100  # Holds every COCO image, so the doubling stops here once.


class ShapeBuckets:
    """Chooses padded shapes. Without graphs, new shapes cost nothing, so the default `grid` is 1."""

    def __init__(self, grid: int, uses_graphs: bool) -> None:
        self.grid = grid
        self.uses_graphs = uses_graphs
        self._slot_count = MIN_SLOT_COUNT
        self._exact_sizes: set[tuple[int, int]] = set()
        self._rounded_sizes: set[tuple[int, int]] = set()

    def choose_padded_size(self, images: Sequence[Tensor], size_divisor: int) -> tuple[int, int]:
        max_size = [max(image.shape[axis] for image in images) for axis in (1, 2)]
        size = round_up_size(max_size, size_divisor)
        if len(self._exact_sizes) <= MAX_EXACT_SIZES:
            self._exact_sizes.add(size)
        if len(self._exact_sizes) <= MAX_EXACT_SIZES:
            return size
        for doubling_count in range(len(self._rounded_sizes) // SIZES_PER_GRID + 1):
            multiple = math.lcm(self.grid * 2**doubling_count, size_divisor)
            rounded_size = round_up_size(size, multiple)
            if rounded_size in self._rounded_sizes:
                break
        if self.uses_graphs:
            self._rounded_sizes.add(rounded_size)
        return rounded_size

    def choose_slot_count(self, max_target_count: int) -> int:
        """Return the padded target count. With graphs it only grows, so that it seldom changes."""
        if not self.uses_graphs:
            return max(max_target_count, 1)
        while self._slot_count < max_target_count:
            if self._slot_count < COCO_SLOT_COUNT:
                self._slot_count = min(2 * self._slot_count, COCO_SLOT_COUNT)
            else:
                self._slot_count *= 2
        return self._slot_count
