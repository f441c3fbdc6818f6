"""EXIF orientations, which map an image's stored coordinates to its displayed ones."""

from typing import NamedTuple

import numpy as np

ORIENTATIONS = range(1, 9)
Size = tuple[int, int]  # height, width


class _Operations(NamedTuple):
    """The operations of one orientation, in the order in which they apply."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False


_IDENTITY = _Operations()
_OPERATIONS = {
    2: _Operations(flip_x=True),
    3: _Operations(flip_x=True, flip_y=True),
    4: _Operations(flip_y=True),
    5: _Operations(transpose=True),
    6: _Operations(transpose=True, flip_x=True),
    7: _Operations(transpose=True, flip_x=True, flip_y=True),
    8: _Operations(transpose=True, flip_y=True),
}


def _get_operations(orientation: int) -> _Operations:
    return _OPERATIONS.get(orientation, _IDENTITY)


def invert_orientation(orientation: int) -> int:
    return {6: 8, 8: 6}.get(orientation, orientation)


def orient_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if _get_operations(orientation).transpose else size


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of (height, width, ...) `pixels` with `orientation` applied."""
    transpose, flip_x, flip_y = _get_operations(orientation)
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def orient_points(points: np.ndarray, orientation: int, oriented_size: Size) -> np.ndarray:
    """Apply `orientation` to (..., 2) xy points."""
    transpose, flip_x, flip_y = _get_operations(orientation)
    points = points[..., ::-1] if transpose else points
    return np.where([flip_x, flip_y], np.array(oriented_size[::-1]) - points, points)


def orient_xywh_boxes(
    boxes: np.ndarray, orientation: int, oriented_size: Size | None
) -> np.ndarray:
    """Apply `orientation` to (n, 4) xywh boxes."""
    if orientation == 1 or oriented_size is None:
        return boxes
    points = np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])  # (2, n, 2)
    points = orient_points(points, orientation, oriented_size)
    return np.hstack([points.min(0), points.max(0) - points.min(0)])
