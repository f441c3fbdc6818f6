"""The size of a model's test-time input, for training and prediction. It imports no framework."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..errors import InputError

MIN_SIZE = 32
MAX_SIZE = 16_384
_ASPECT_PRESERVING_TYPES = ("ShortSideResize", "FitInside")


def check_size(name: str, value: object) -> None:
    """Raise `InputError` unless `value` is None, or an integer length in pixels within the limits."""
    is_valid = isinstance(value, Integral) and MIN_SIZE <= int(value) <= MAX_SIZE
    if value is not None and not is_valid:
        limits = f"from {MIN_SIZE} to {MAX_SIZE:,}"
        raise InputError(f"{name} must be a whole number of pixels {limits}, not {value!r}.")


def check_tile(value: object) -> None:
    """Raise `InputError` unless `value` is None, a tile size in pixels, or 0 for no tiling."""
    if not (isinstance(value, Integral) and value == 0):
        check_size("tile, unless it is 0,", value)


def round_to_multiple(length: float, multiple: int) -> int:
    """Round `length` to the nearest positive multiple of `multiple`."""
    return multiple * max(round(length / multiple), 1)


def keeps_aspect_ratio(transform: Mapping[str, Any]) -> bool:
    """Return whether a resize transform fits an image into its scale, rather than stretching it."""
    resize_type = str(transform.get("resize_type") or transform.get("type"))
    return bool(transform.get("keep_ratio", resize_type.endswith(_ASPECT_PRESERVING_TYPES)))


def find_resize(transforms: Sequence[dict]) -> dict | None:
    """Return the transform whose `scale` sets the image size."""
    return next((transform for transform in transforms if transform.get("scale")), None)


def replace_long_edge(transforms: Sequence[dict], size: int, multiple: int = 1) -> list[dict]:
    """Return test transforms that resize to a long edge of `size`, and pad to match.

    A stretching transform keeps the aspect ratio of its scale. Both edges are rounded to `multiple`,
    because a model that never saw padding in training treats padding as image content.
    """
    resize = find_resize(transforms)
    if resize is None:
        raise InputError(
            f"size={size} is not supported: the model's preprocessing has no scale, so it "
            "cannot take another size."
        )
    size = round_to_multiple(size, multiple)
    edges = (1, 1) if keeps_aspect_ratio(resize) else np.broadcast_to(resize["scale"], 2).tolist()
    scale = tuple(round_to_multiple(edge * size / max(edges), multiple) for edge in edges)
    return [
        {**transform, **{key: scale for key in ("scale", "size") if transform.get(key)}}
        for transform in transforms
    ]
