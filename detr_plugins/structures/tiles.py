"""Tiled inference on a large image, with one detection for each object.

Detections of two tiles are merged if they match within the tiles' intersection. An object that is
truncated in every tile gets an extra tile, centered on it. If it is larger than a tile, its
truncated detections are united.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from ..errors import InputError
from ..image.exif import Size
from .boxes import compute_iou
from .detections import ImageDetections
from .rle import decode_mask_crop, encode_mask_crop

_MIN_OVERLAP_FRACTION = 0.25  # of the tile size
_MARGIN_FRACTION = 0.03  # of the tile size. A box this close to an interior edge may be truncated.
_MATCH_IOU_THRESHOLD = 0.5  # for two boxes that are clipped to their tiles' intersection
_MAX_EXTRA_TILE_FRACTION = 0.25  # of the grid's tiles
_MIN_EXTRA_TILE_LIMIT = 4

type Window = tuple[int, int, int, int]  # a tile's xyxy in the image
type DetectFunction = Callable[[Iterable[np.ndarray]], Iterable[ImageDetections]]
type _DetectionId = tuple[Window, int]  # a tile, and an index among its detections
type _Group = dict[Window, int]  # one object: the index of its detection in each tile


class _TileDetection(NamedTuple):
    window: Window
    box: np.ndarray  # xyxy in the image
    label: int
    score: float
    rle: dict | None  # in the tile
    clearance: float  # pixels to the tile's nearest interior edge, minus the margin


class _MergedDetection(NamedTuple):
    box: np.ndarray
    representative: _TileDetection  # gives the label and the score
    mask_sources: Sequence[_TileDetection]


def _compute_tile_offsets(length: int, tile_size: int) -> list[int]:
    max_offset = max(length - tile_size, 0)
    tile_count = math.ceil(max_offset / (tile_size * (1 - _MIN_OVERLAP_FRACTION))) + 1
    return np.linspace(0, max_offset, tile_count).round().astype(int).tolist()


def count_grid_tiles(image_size: Size, tile_size: int) -> int:
    """Return the number of overlapping tiles that `detect_in_tiles` starts with."""
    return math.prod(len(_compute_tile_offsets(length, tile_size)) for length in image_size)


def count_tiles_per_epoch(image_size: Size, tile_size: int) -> int:
    """Return the number of random training crops that together have the image's area."""
    return round(math.prod(max(length / tile_size, 1) for length in image_size))


def _clip_boxes(boxes: np.ndarray, window: Sequence[float]) -> np.ndarray:
    return boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))


def _compute_enclosing_box(detections: Sequence[_TileDetection]) -> np.ndarray:
    boxes = np.array([_clip_boxes(detection.box, detection.window) for detection in detections])
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _compute_area(detection: _TileDetection) -> float:
    return np.prod(detection.box[2:] - detection.box[:2])


def _are_all_truncated(detections: Sequence[_TileDetection]) -> bool:
    return all(detection.clearance <= 0 for detection in detections)


class _Tiling:
    """The detections of each tile. A grid index keeps the cost linear in the number of tiles."""

    def __init__(self, image_size: Size, tile_size: int) -> None:
        self.image_size = image_size
        self.tile_size = tile_size
        self.detections: dict[Window, list[_TileDetection]] = {}
        self.has_masks = False
        self._windows_by_cell: dict[tuple[int, int], list[Window]] = defaultdict(list)

    def add_window(self, left: float, top: float) -> Window:
        """Add a tile at this position, shifted to lie inside the image."""
        height, width = self.image_size
        x = max(min(round(left), width - self.tile_size), 0)
        y = max(min(round(top), height - self.tile_size), 0)
        window = x, y, min(x + self.tile_size, width), min(y + self.tile_size, height)
        if window not in self.detections:
            self.detections[window] = []
            self._windows_by_cell[x // self.tile_size, y // self.tile_size].append(window)
        return window

    def _find_nearby_windows(self, x: float, y: float) -> Iterator[Window]:
        column = int(x // self.tile_size)
        row = int(y // self.tile_size)
        for cell in product(range(column - 1, column + 2), range(row - 1, row + 2)):
            yield from self._windows_by_cell.get(cell, ())

    def _compute_clearance(self, box: np.ndarray, window: Window) -> float:
        """Ignore the tile edges that lie on the image border, because they truncate nothing."""
        height, width = self.image_size
        distances = (box - window) * (1, 1, -1, -1)
        is_interior_edge = np.not_equal(window, (0, 0, width, height))
        min_distance = float(distances[is_interior_edge].min(initial=np.inf))
        return min_distance - _MARGIN_FRACTION * self.tile_size

    def is_inside_a_tile(self, box: np.ndarray) -> bool:
        windows = self._find_nearby_windows(*box[:2])
        return any(self._compute_clearance(box, window) > 0 for window in windows)

    def detect_in_windows(
        self, bgr: np.ndarray, windows: Sequence[Window], detect: DetectFunction
    ) -> None:
        crops = (bgr[top:bottom, left:right] for left, top, right, bottom in windows)
        for window, detections in zip(windows, detect(crops), strict=True):
            if detections.segments is not None:
                raise InputError(
                    f"tile={self.tile_size} is not supported: a panoptic model predicts one "
                    "segment map for each image, so it cannot run in tiles."
                )
            self.has_masks = detections.masks is not None
            boxes = detections.boxes.astype(float) + np.tile(window[:2], 2)
            rles = detections.masks or [None] * len(boxes)
            rows = zip(boxes, detections.labels, detections.scores, rles, strict=True)
            self.detections[window] = [
                _TileDetection(window, box, label, score, rle, self._compute_clearance(box, window))
                for box, label, score, rle in rows
            ]

    def _find_matches(self) -> Iterator[tuple[tuple, _DetectionId, _DetectionId]]:
        """Yield matching pairs, each after a sort key: equal labels first, then the highest IoU."""
        boxes = {
            window: np.array([detection.box for detection in detections])
            for window, detections in self.detections.items()
            if detections
        }
        for window in boxes:
            for neighbor in self._find_nearby_windows(*window[:2]):
                if neighbor <= window or neighbor not in boxes:
                    continue
                top_left = np.maximum(window, neighbor)[:2]
                bottom_right = np.minimum(window, neighbor)[2:]
                if not (top_left < bottom_right).all():
                    continue
                intersection = (*top_left, *bottom_right)
                ious = compute_iou(
                    _clip_boxes(boxes[window], intersection),
                    _clip_boxes(boxes[neighbor], intersection),
                )
                for row, column in np.argwhere(ious > _MATCH_IOU_THRESHOLD).tolist():
                    label = self.detections[window][row].label
                    labels_differ = label != self.detections[neighbor][column].label
                    yield (labels_differ, -ious[row, column]), (window, row), (neighbor, column)

    def group_detections(self) -> list[list[_TileDetection]]:
        """Return the detections of each object, with at most one from any tile."""
        groups = {
            (window, index): {window: index}
            for window, detections in self.detections.items()
            for index in range(len(detections))
        }
        for _, first_id, second_id in sorted(self._find_matches()):
            smaller, larger = sorted((groups[first_id], groups[second_id]), key=len)
            if smaller.keys().isdisjoint(larger):
                larger.update(smaller)
                groups.update(dict.fromkeys(smaller.items(), larger))
        unique_groups = {id(group): group for group in groups.values()}
        for duplicate in self._find_unconfirmed_duplicates(groups):
            unique_groups.pop(id(duplicate), None)
        return [
            [self.detections[window][index] for window, index in group.items()]
            for group in unique_groups.values()
        ]

    def _find_unconfirmed_duplicates(
        self, groups: Mapping[_DetectionId, _Group]
    ) -> Iterator[_Group]:
        """Yield each second box on an object, unless most tiles that contain the object have it.

        Otherwise, every additional tile would raise the probability of a duplicate.
        """
        for window, detections in self.detections.items():
            boxes = np.reshape([detection.box for detection in detections], (-1, 4))
            is_duplicate = np.triu(compute_iou(boxes, boxes) > _MATCH_IOU_THRESHOLD, 1)
            for better_index, worse_index in np.argwhere(is_duplicate):
                original = groups[window, better_index]
                duplicate = groups[window, worse_index]
                containing_tiles = [
                    tile
                    for tile, index in original.items()
                    if self.detections[tile][index].clearance > 0
                ]
                missing_count = sum(tile not in duplicate for tile in containing_tiles)
                is_unconfirmed = 0 < len(containing_tiles) <= 2 * missing_count
                if is_unconfirmed and len(duplicate) < len(original):
                    yield duplicate


def _add_centered_windows(tiling: _Tiling) -> list[Window]:
    """Add a tile for each object that fits in one, but is truncated in every existing tile.

    Their number is limited, highest scores first. At a threshold of 0, or early in training, the
    false positives would otherwise need several times as many tiles as the grid has.
    """
    max_length = tiling.tile_size * (1 - 2 * _MARGIN_FRACTION) - 1
    max_count = max(round(_MAX_EXTRA_TILE_FRACTION * len(tiling.detections)), _MIN_EXTRA_TILE_LIMIT)
    groups = filter(_are_all_truncated, tiling.group_detections())
    windows: list[Window] = []
    for group in sorted(groups, key=lambda group: -max(detection.score for detection in group)):
        if len(windows) == max_count:
            break
        box = _compute_enclosing_box(group)
        if (box[2:] - box[:2]).max() < max_length and not tiling.is_inside_a_tile(box):
            left, top = (box[:2] + box[2:] - tiling.tile_size) / 2
            windows.append(tiling.add_window(left, top))
    return windows


def _merge_groups(tiling: _Tiling) -> Iterator[_MergedDetection]:
    for group in tiling.group_detections():
        if not _are_all_truncated(group):
            best = max(group, key=lambda detection: detection.clearance)
            yield _MergedDetection(best.box, best, [best])
            continue
        box = _compute_enclosing_box(group)
        # If a tile contains the box and detected nothing there, the group is a false positive.
        if not tiling.is_inside_a_tile(box):
            yield _MergedDetection(box, max(group, key=_compute_area), group)


def _merge_masks(detections: Sequence[_TileDetection], image_size: Size) -> dict:
    """Return the union of the masks, as one RLE of the whole image."""
    rles = []
    for detection in detections:
        assert detection.rle is not None
        crop = decode_mask_crop(detection.rle)
        left, top = detection.window[:2]
        crop = crop._replace(left=crop.left + left, top=crop.top + top)
        rles.append(encode_mask_crop(crop, image_size))
    return rles[0] if len(rles) == 1 else coco_mask.merge(rles)


def detect_in_tiles(bgr: np.ndarray, tile_size: int, detect: DetectFunction) -> ImageDetections:
    """Return the detections of the whole image, by descending score.

    `detect` takes crops, and returns each crop's detections by descending score, with masks as RLE.
    """
    height, width = bgr.shape[:2]
    image_size = height, width
    tiling = _Tiling(image_size, tile_size)
    row_offsets = _compute_tile_offsets(height, tile_size)
    column_offsets = _compute_tile_offsets(width, tile_size)
    grid = [tiling.add_window(left, top) for top, left in product(row_offsets, column_offsets)]
    tiling.detect_in_windows(bgr, grid, detect)
    tiling.detect_in_windows(bgr, _add_centered_windows(tiling), detect)

    merged = sorted(_merge_groups(tiling), key=lambda detection: -detection.representative.score)
    masks = None
    if tiling.has_masks:
        masks = [_merge_masks(detection.mask_sources, image_size) for detection in merged]
    return ImageDetections(
        np.reshape([detection.box for detection in merged], (-1, 4)),
        np.array([detection.representative.label for detection in merged], int),
        np.array([detection.representative.score for detection in merged], np.float32),
        masks,
    )
