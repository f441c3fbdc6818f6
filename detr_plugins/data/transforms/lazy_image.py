"""An image that records crops, flips, padding, resizing and color operations, to apply them later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from ...image.decode import ReducedImage, read_reduced_image
from ...image.exif import Size
from .photometric import ColorOp

_THUMBNAIL_EDGE = 64  # Enough pixels to estimate the mean luma.
_MARGINS = np.arange(16)  # Candidate counts of source pixels to resample beyond the visible ones.
_MARGIN_COST = 0.004  # Each margin pixel must reduce the alignment error by this many pixels.


class _Axis(NamedTuple):
    """Maps the source coordinate x to `scale * x + offset`. Outside `start:stop` is padding."""

    length: int
    start: float
    stop: float
    scale: float = 1.0
    offset: float = 0.0
    is_flipped: bool = False  # The flip applies after the other fields.

    def crop(self, start: int, stop: int) -> Self:
        """Crop to `start:stop`. Bounds outside the axis add padding."""
        if self.is_flipped:
            start, stop = self.length - stop, self.length - start
        return self._replace(
            length=stop - start,
            start=max(self.start, start) - start,
            stop=min(self.stop, stop) - start,
            offset=self.offset - start,
        )

    def apply_slice(self, index: slice) -> Self:
        if index == slice(None, None, -1):
            return self._replace(is_flipped=not self.is_flipped)
        start, stop, step = index.indices(self.length)
        if step != 1:
            raise IndexError(f"LazyImage supports only crops and flips, not the slice {index}.")
        return self.crop(start, stop)

    def resize(self, length: int) -> Self:
        factor = length / self.length
        return self._replace(
            length=length,
            start=self.start * factor,
            stop=self.stop * factor,
            scale=self.scale * factor,
            offset=self.offset * factor,
        )

    @property
    def content_slice(self) -> slice:
        """The output pixels that are not padding."""
        return slice(round(self.start), round(self.stop))

    def compute_sampling(self, reduction: float, origin: float) -> tuple[range, int, slice]:
        """Return the decoded pixels to read, their resized length, and the content within that.

        The resampling filter maps whole pixels to whole pixels. So each edge moves outward, to
        where the two grids nearly coincide, which aligns image and boxes to a fraction of a pixel.
        `reduction` and `origin` are those of the `ReducedImage`.
        """
        scale = self.scale * reduction
        offset = self.offset - origin * scale
        margin_costs = _MARGIN_COST * max(scale, 1) * _MARGINS

        def select_edge(source_edges: np.ndarray) -> tuple[int, int]:
            output_edges = source_edges * scale + offset
            best_index = np.argmin(np.abs(output_edges - output_edges.round()) + margin_costs)
            return int(source_edges[best_index]), round(output_edges[best_index])

        content = self.content_slice
        max_source_start = math.floor((content.start - offset) / scale + 1e-6)
        min_source_stop = math.ceil((content.stop - offset) / scale - 1e-6)
        source_start, output_start = select_edge(max_source_start - _MARGINS)
        source_stop, output_stop = select_edge(min_source_stop + _MARGINS)
        return (
            range(source_start, source_stop),
            output_stop - output_start,
            slice(content.start - output_start, content.stop - output_start),
        )


def _crop_with_border(pixels: np.ndarray, rows: range, columns: range) -> np.ndarray:
    """Crop `pixels`, and replicate the border where the ranges extend beyond the image."""
    height, width = pixels.shape[:2]
    crop = pixels[max(rows.start, 0) : rows.stop, max(columns.start, 0) : columns.stop]
    overhangs = (-rows.start, rows.stop - height, -columns.start, columns.stop - width)
    top, bottom, left, right = (max(overhang, 0) for overhang in overhangs)
    if top or bottom or left or right:
        return cv2.copyMakeBorder(crop, top, bottom, left, right, cv2.BORDER_REPLICATE)
    return crop


def _resize_bilinear(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Match Pillow's bilinear filter to within one intensity level, in a fraction of its time."""
    if pixels.shape[:2] == size:
        return pixels
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    image = F.interpolate(image, size, mode="bilinear", antialias=True)
    return image[0].permute(1, 2, 0).numpy()


@dataclass(frozen=True)
class LazyImage:
    """Has the `shape` and slicing of the (height, width, 3) uint8 BGR array that it materializes.

    It is immutable, so each operation returns a new image.
    """

    source: np.ndarray | str  # Pixels, or the path of a JPEG.
    rows: _Axis
    columns: _Axis
    color_ops: tuple[ColorOp, ...] = ()
    fill: tuple[int, ...] = (0, 0, 0)
    is_cropped_or_padded: bool = False
    ndim = 3
    dtype = np.dtype(np.uint8)

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Self:
        height, width = pixels.shape[:2]
        return cls(pixels, _Axis(height, 0, height), _Axis(width, 0, width))

    @classmethod
    def from_jpeg(cls, path: str, size: Size) -> Self:
        height, width = size
        return cls(path, _Axis(height, 0, height), _Axis(width, 0, width))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows.length, self.columns.length, 3

    def __getitem__(self, index: tuple[Any, ...]) -> Self:
        rows = self.rows.apply_slice(index[0])
        columns = self.columns.apply_slice(index[1])
        is_cropped = (rows.length, columns.length) != self.shape[:2]
        return replace(
            self,
            rows=rows,
            columns=columns,
            is_cropped_or_padded=self.is_cropped_or_padded or is_cropped,
        )

    def pad(self, padding: Sequence[int], fill: Sequence[int]) -> Self:
        """Add (left, top, right, bottom) `padding` in the BGR color `fill`."""
        has_other_fill = self._has_padding() and tuple(fill) != self.fill
        image = self._apply_pending_ops() if has_other_fill else self
        left, top, right, bottom = padding
        return replace(
            image,
            rows=image.rows.crop(-top, image.rows.length + bottom),
            columns=image.columns.crop(-left, image.columns.length + right),
            fill=tuple(fill),
            is_cropped_or_padded=True,
        )

    def resize(self, size: Size) -> Self:
        """Resize to `size`. Detail that an earlier downscaling removed stays lost, as in the papers."""
        upscales_after_downscaling = any(
            axis.scale < 1 and length > axis.length
            for axis, length in zip((self.rows, self.columns), size, strict=True)
        )
        image = self._apply_pending_ops() if upscales_after_downscaling else self
        height, width = size
        return replace(image, rows=image.rows.resize(height), columns=image.columns.resize(width))

    def add_color_ops(self, color_ops: Sequence[ColorOp]) -> Self:
        """Record `color_ops`. They see the full source, so a crop or padding is applied first."""
        image = self._apply_pending_ops() if self.is_cropped_or_padded and color_ops else self
        return replace(image, color_ops=(*image.color_ops, *color_ops))

    def materialize(self) -> np.ndarray:
        axes = (self.rows, self.columns)
        if self._has_padding():
            image: np.ndarray = np.empty(self.shape, np.uint8)
            # Broadcasting a row is faster than broadcasting a pixel.
            image[:] = np.tile(np.array(self.fill, np.uint8), (self.columns.length, 1))
            if all(axis.content_slice.start < axis.content_slice.stop for axis in axes):
                image[self.rows.content_slice, self.columns.content_slice] = self._render_content()
        else:
            image = self._render_content()
        for flip_code, axis in enumerate(axes):
            if axis.is_flipped:
                image = cv2.flip(image, flip_code)
        return np.ascontiguousarray(image)

    def _apply_pending_ops(self) -> Self:
        return self.from_array(self.materialize())

    def _has_padding(self) -> bool:
        axes = (self.rows, self.columns)
        return any(axis.content_slice != slice(0, axis.length) for axis in axes)

    def _decode_source(self) -> ReducedImage:
        if isinstance(self.source, np.ndarray):
            return ReducedImage(self.source)
        return read_reduced_image(self.source, 1 / max(self.rows.scale, self.columns.scale))

    def _render_content(self) -> np.ndarray:
        """Return the pixels inside the padding, before any flip."""
        source, reduction, (left, top) = self._decode_source()
        rows, height, content_rows = self.rows.compute_sampling(reduction, top)
        columns, width, content_columns = self.columns.compute_sampling(reduction, left)
        crop = _crop_with_border(source, rows, columns)
        # The color operations run at the lower of the two resolutions.
        if crop.shape[0] * crop.shape[1] < height * width:
            crop = _resize_bilinear(self._apply_color_ops(crop, source), (height, width))
        else:
            crop = self._apply_color_ops(_resize_bilinear(crop, (height, width)), source)
        return crop[content_rows, content_columns]

    def _apply_color_ops(self, crop: np.ndarray, source: np.ndarray) -> np.ndarray:
        stride_y, stride_x = (math.ceil(length / _THUMBNAIL_EDGE) for length in source.shape[:2])
        thumbnail = source[stride_y // 2 :: stride_y, stride_x // 2 :: stride_x]
        for color_op in self.color_ops:
            crop = color_op(crop, thumbnail)
            thumbnail = color_op(thumbnail, thumbnail)
        return crop


def as_lazy_image(image: np.ndarray | LazyImage) -> LazyImage:
    if isinstance(image, LazyImage):
        return image
    return LazyImage.from_array(image.astype(np.uint8, copy=False))
