"""The rows of a YOLO label file: a class index, then a box, a polygon, or a box with keypoints."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import InputError
from ...image.exif import Size
from ...structures.boxes import get_bounding_xywh
from ...structures.polygons import as_one_polygon
from ...text_files import read_lines, read_text_prefix
from .per_image import Shape
from .yolo_names import ClassList

_ROW_PATTERN = re.compile(r"\W*\d[\d.]*([ \t,]+[-+.\deE]+){4}", re.ASCII)
_VISIBILITIES = {0, 1, 2}
_MIN_KEYPOINTS = 4  # With fewer, a polygon along the image's border can look like keypoints.


def has_label_rows(file: str) -> bool:
    return os.path.isfile(file) and bool(_ROW_PATTERN.match(read_text_prefix(file)))


def _get_visibilities(values: Sequence[float]) -> Sequence[float]:
    """Return each keypoint's visibility, if `values` can be a box and then x, y and visibility."""
    visibilities = values[6::3]
    return visibilities if len(values) % 3 == 1 and set(visibilities) <= _VISIBILITIES else ()


def _iterate_rows(files: Iterable[str]) -> Iterator[list[float]]:
    """Yield each row's values after its class. An invalid file fails only the split that it is in."""
    for file in files:
        with suppress(ValueError):
            yield from (list(map(float, row.split()[1:])) for row in read_lines(file))


def are_keypoint_files(files: Iterable[str]) -> bool:
    """Return whether every row that is longer than a box holds keypoints, and not a polygon."""
    is_unambiguous = False
    for values in _iterate_rows(files):
        visibilities = _get_visibilities(values)
        if len(values) > 5 and not visibilities:
            return False
        is_unambiguous |= 2 in visibilities or len(visibilities) >= _MIN_KEYPOINTS
    return is_unambiguous


def _get_class_name(label: float, class_list: ClassList) -> str:
    class_count = len(class_list.names)
    if not label.is_integer() or not 0 <= label < class_count:
        raise ValueError(
            f"the class index {label:g} is invalid, as {os.path.basename(class_list.file)} has "
            f"{class_count} classes"
        )
    name = class_list.names[int(label)]
    if not name:
        raise ValueError(
            f"class {label:g} is line {label + 1:g} of {class_list.file}, which is blank"
        )
    return name


def _parse_row(
    row: str, size: Size, class_list: ClassList, detect_keypoints: Callable[[], bool]
) -> Shape:
    label, *values = map(float, row.split())
    name = _get_class_name(label, class_list)
    if len(values) < 4:
        raise ValueError(
            "expected a box's center and size, or a polygon's points, after the class index, "
            f"but there are only {len(values)} values"
        )
    is_box = len(values) <= 5 or class_list.has_keypoints or detect_keypoints()
    values = values[: 4 if is_box else len(values) // 2 * 2]  # An unpaired value is a confidence.
    if not (min(values) >= -0.5 and max(values) <= 1.5 and math.isfinite(sum(values))):
        raise ValueError(
            f"the coordinates must be fractions of the image size, from 0 to 1, but are {values[:8]}"
        )
    height, width = size
    if is_box:
        cx, cy, w, h = values
        return Shape(name, ((cx - w / 2) * width, (cy - h / 2) * height, w * width, h * height))
    points = np.reshape(values, (-1, 2)) * (width, height)
    return Shape(name, get_bounding_xywh(points), [points.ravel().tolist()])


def read_shapes(
    file: str, size: Size, class_list: ClassList, detect_keypoints: Callable[[], bool]
) -> list[Shape]:
    """Read a label file, for an image of `size`. A repeated row counts once.

    Args:
        detect_keypoints: Returns whether the data set's long rows are keypoints. It reads every
            label file, so it is called only for such a row.
    """
    shapes: dict[tuple, Shape] = {}
    for line_number, row in enumerate(read_lines(file), 1):
        try:
            if row.strip():
                shapes[tuple(row.split())] = _parse_row(row, size, class_list, detect_keypoints)
        except ValueError as error:
            raise InputError(f"{file}, line {line_number}: {error}.") from error
    return list(shapes.values())


def format_row(label: int, xywh_box: np.ndarray, mask: Any, size: Size) -> str:
    """Return a box row if `mask` is None, and otherwise a polygon row: the box, if `mask` is empty."""
    x, y, width, height = xywh_box
    if mask is None:
        points = np.array([(x + width / 2, y + height / 2), (width, height)])
    else:
        points = as_one_polygon(mask, size)
        if not len(points):
            points = np.array([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
    return " ".join([str(label), *map(str, (points / size[::-1]).flat)])
