"""Instance masks that record crops, flips and resizing, to apply them later."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import mmcv
import numpy as np
from mmdet.structures.mask import BitmapMasks
from pycocotools import mask as mask_utils

from ...image.exif import Size
from ...structures.rle import MaskCrop, crop_mask, decode_mask_crop, encode_mask, find_nonzero_span

type MaskSource = np.ndarray | dict | list[np.ndarray]  # A bitmap, an RLE or polygons.


def create_zero_masks(count: int, size: Size) -> BitmapMasks:
    masks = BitmapMasks([], *size)
    masks.masks = np.zeros((count, *size), np.uint8)  # The constructor would copy the array.
    return masks


def _rasterize_polygons(flat_polygons: list[np.ndarray], size: Size) -> MaskCrop:
    """Rasterize only the polygons' bounding box, within an image of `size`."""
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in flat_polygons]
    points = np.concatenate(polygons)
    image_wh = np.array(size[::-1])
    origin = (points.min(0) - 1).clip(0, image_wh - 1).astype(int)
    width, height = (points.max(0) + 2).clip(origin + 1, image_wh).astype(int) - origin
    translated_polygons = [(polygon - origin).ravel() for polygon in polygons]
    pixels = mask_utils.decode(encode_mask(translated_polygons, (height, width)))
    return MaskCrop(origin[0], origin[1], pixels)


def decode_mask_source(source: MaskSource, size: Size) -> MaskCrop:
    """Return the pixels of a mask in an image of `size`, within about its bounding box."""
    if isinstance(source, list):
        return _rasterize_polygons(source, size)
    if isinstance(source, dict):
        return decode_mask_crop(encode_mask(source, size))
    return crop_mask(source)


def _resize_indices(indices: np.ndarray, length: int, pixel_offset: float) -> np.ndarray:
    """Resize by nearest neighbor, sampling at the fraction `pixel_offset` of each output pixel."""
    return indices[((np.arange(length) + pixel_offset) * (1 / (length / len(indices)))).astype(int)]


@dataclass(frozen=True)
class LazyMasks:
    """Has the methods of `BitmapMasks` that MMDetection's flip, crop and resize transforms call."""

    sources: Sequence[MaskSource]
    source_size: Size
    rows: np.ndarray  # The source row of each output row.
    columns: np.ndarray  # The source column of each output column.

    @classmethod
    def from_sources(cls, sources: Sequence[MaskSource], size: Size) -> Self:
        return cls(sources, size, np.arange(size[0]), np.arange(size[1]))

    @classmethod
    def from_bitmaps(cls, masks: BitmapMasks) -> Self:
        return cls.from_sources(list(masks), (masks.height, masks.width))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, selection: np.ndarray) -> Self:
        indices = np.arange(len(self))[selection]
        return replace(self, sources=[self.sources[index] for index in indices])

    def flip(self, direction: str) -> Self:
        rows = self.rows if direction == "horizontal" else self.rows[::-1]
        columns = self.columns if direction == "vertical" else self.columns[::-1]
        return replace(self, rows=rows, columns=columns)

    def crop(self, xyxy: np.ndarray) -> Self:
        left, top, right, bottom = xyxy
        return replace(self, rows=self.rows[top:bottom], columns=self.columns[left:right])

    def resize(self, size: Size, sample_centers: bool = False) -> Self:
        """Sample at pixel corners like MMDetection, or with `sample_centers` like Pillow."""
        pixel_offset = 0.5 if sample_centers else 0.0
        rows = _resize_indices(self.rows, size[0], pixel_offset)
        columns = _resize_indices(self.columns, size[1], pixel_offset)
        return replace(self, rows=rows, columns=columns)

    def rescale(self, scale: tuple[int, int]) -> Self:
        width, height = mmcv.rescale_size((len(self.columns), len(self.rows)), scale)
        return self.resize((height, width))

    def materialize(self) -> BitmapMasks:
        masks, _ = self.materialize_with_boxes((len(self.rows), len(self.columns)))
        return masks

    def materialize_with_boxes(self, padded_size: Size) -> tuple[BitmapMasks, np.ndarray]:
        """Return the masks, padded at the right and bottom, and their (n, 4) xyxy bounding boxes.

        The box of an empty mask is all zeros.
        """
        masks = create_zero_masks(len(self), padded_size)
        boxes = np.zeros((len(self), 4), np.float32)
        for source, mask, box in zip(self.sources, masks.masks, boxes, strict=True):
            left, top, pixels = decode_mask_source(source, self.source_size)
            height, width = pixels.shape[:2]
            rows = find_nonzero_span((top <= self.rows) & (self.rows < top + height))
            columns = find_nonzero_span((left <= self.columns) & (self.columns < left + width))
            pixels = pixels[self.rows[rows] - top][:, self.columns[columns] - left]
            if pixels.any():
                mask[rows, columns] = pixels
                y_span, x_span = crop_mask(pixels).window
                box[:] = x_span.start, y_span.start, x_span.stop, y_span.stop
                box += (columns.start, rows.start) * 2
        return masks, boxes


def as_lazy_masks(masks: BitmapMasks | LazyMasks) -> LazyMasks:
    return masks if isinstance(masks, LazyMasks) else LazyMasks.from_bitmaps(masks)
