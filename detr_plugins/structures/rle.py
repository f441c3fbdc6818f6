"""Masks in COCO's run-length encoding (RLE), and their conversion from and to other forms."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..image.exif import Size, orient_pixels, orient_points


class PanopticSegment(NamedTuple):
    """A mask that is stored as the pixels with one id in a panoptic PNG file."""

    png: str  # The file's path.
    id: int
    orientation: int = 1  # The EXIF orientation to apply when the file is read.


class MaskCrop(NamedTuple):
    """A rectangle of a mask, outside of which the mask is zero."""

    left: int
    top: int
    pixels: np.ndarray  # (height, width) booleans, or bytes of 0 and 1.

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of the whole mask that `pixels` covers."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


def find_nonzero_span(values: np.ndarray) -> slice:
    """Return the slice from the first to the last nonzero element of a vector."""
    indices = np.flatnonzero(values)
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0)


def crop_mask(mask: np.ndarray) -> MaskCrop:
    """Return a view of a (height, width) mask, cropped to the bounding box of its pixels."""
    rows = find_nonzero_span(mask.max(1, initial=0))
    columns = find_nonzero_span(mask[rows].max(0, initial=0))
    return MaskCrop(columns.start, rows.start, mask[rows, columns])


def encode_mask(segmentation: Any, size: Size) -> dict:
    """Convert polygons in an image of `size`, or RLE, to compressed RLE."""
    if isinstance(segmentation, list):
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6] or [[0.0] * 6]
        return mask_utils.merge(mask_utils.frPyObjects(polygons, *size))
    if isinstance(segmentation["counts"], list):
        return mask_utils.frPyObjects(segmentation, *segmentation["size"])
    return segmentation


def encode_dense_mask(mask: np.ndarray) -> dict:
    """Convert (height, width) booleans to compressed RLE."""
    return mask_utils.encode(np.asfortranarray(mask, np.uint8))


def as_json_rle(rle: dict) -> dict:
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def _get_digits(rle: dict) -> np.ndarray:
    """Return the 6-bit value of each character of compressed RLE."""
    counts = rle["counts"]
    return np.frombuffer(counts.encode() if isinstance(counts, str) else counts, np.uint8) - 48


def _decode_run_lengths(digits: np.ndarray) -> np.ndarray:
    """Decode signed variable-length integers: five data bits and a continuation bit in each digit.

    From the fourth run on, each is stored as its difference from the run two before it.
    """
    ends = np.flatnonzero(digits < 32)
    starts = np.append(0, ends[:-1] + 1)
    shifts = 5 * (np.arange(len(digits)) - np.repeat(starts, ends - starts + 1))
    run_lengths = np.add.reduceat((digits & 31).astype(np.int64) << shifts, starts)
    run_lengths -= (digits[ends] & 16).astype(np.int64) << (shifts[ends] + 1)  # The sign bit.
    run_lengths[1::2] = run_lengths[1::2].cumsum()
    run_lengths[2::2] = run_lengths[2::2].cumsum()
    return run_lengths


def check_rle(rle: dict) -> None:
    """Raise `ValueError` unless the counts sum to height × width.

    pycocotools never returns from the IoU of two masks whose counts have different sums.
    """
    digits = _get_digits(rle)
    if len(digits) and digits.max() < 64 and digits[-1] < 32:
        run_lengths = _decode_run_lengths(digits)
        if run_lengths.min() >= 0 and run_lengths.sum() == rle["size"][0] * rle["size"][1]:
            return
    raise ValueError(f"the RLE counts do not fill the mask's size {rle['size']}")


def decode_mask_crop(rle: dict) -> MaskCrop:
    """Decode compressed RLE within its bounding box, in time that depends on the box's area only."""
    height = rle["size"][0]
    boundaries = _decode_run_lengths(_get_digits(rle)).cumsum()
    ends = boundaries[1::2]
    starts = boundaries[::2][: len(ends)]
    is_nonempty = ends > starts
    starts = starts[is_nonempty]
    ends = ends[is_nonempty]
    if not len(starts):
        return MaskCrop(0, 0, np.zeros((0, 0), bool))

    # RLE is column-major. A run that continues in the next column touches the top and the bottom.
    first_columns, first_rows = divmod(starts, height)
    last_columns, last_rows = divmod(ends - 1, height)
    has_wrapping_run = (last_columns > first_columns).any()
    top, bottom = (0, height) if has_wrapping_run else (first_rows.min(), last_rows.max() + 1)
    left = first_columns[0]
    crop_width = last_columns[-1] + 1 - left
    crop_height = bottom - top

    crop_starts = (first_columns - left) * crop_height + first_rows - top
    crop_boundaries = np.stack([crop_starts, crop_starts + ends - starts], 1).ravel()
    run_lengths = np.diff(crop_boundaries, prepend=0, append=crop_width * crop_height)
    pixels = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)
    return MaskCrop(int(left), int(top), pixels.reshape(crop_width, crop_height).T)


def encode_mask_crop(crop: MaskCrop, size: Size) -> dict:
    """Return compressed RLE for an image of `size`, without allocating the whole mask."""
    height, width = size
    columns, rows = np.nonzero(np.diff(crop.pixels.T, axis=1, prepend=False, append=False))
    boundaries = (columns + crop.left) * height + rows + crop.top
    # A run that ends where the next starts is merged with it, and no empty run follows the last.
    boundaries, counts = np.unique(boundaries, return_counts=True)
    boundaries = boundaries[(counts == 1) & (boundaries < height * width)]
    run_lengths = np.diff(boundaries, prepend=0, append=height * width)
    return encode_mask({"size": list(size), "counts": run_lengths.tolist()}, size)


def orient_mask(mask: Any, orientation: int, oriented_size: Size) -> Any:
    """Apply an EXIF orientation to a panoptic segment, to polygons or to RLE."""
    if isinstance(mask, PanopticSegment):
        return mask._replace(orientation=orientation)
    if isinstance(mask, list):
        return [
            orient_points(np.reshape(polygon, (-1, 2)), orientation, oriented_size).ravel().tolist()
            for polygon in mask
        ]
    pixels = mask_utils.decode(encode_mask(mask, mask["size"]))
    return encode_dense_mask(orient_pixels(pixels, orientation))
