"""Converting samples of any dtype, with or without alpha, to 8-bit color."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..errors import InputError

_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MAX_OVERSHOOT = 0.5  # As a fraction of the range. Bicubic resizing overshoots by up to 0.45.
_MIN_FLOAT_BYTE_MAXIMUM = 8  # A smaller maximum may be that of a normalized or amplified image.
_WHITE_FOREGROUND_THRESHOLD = 235


class PixelRange(NamedTuple):
    """The black and white levels of images that are not 8-bit."""

    black: float
    white: float

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Self:
        """Return the standard range that `samples` fill at least a quarter of, or else their own."""
        if samples.dtype.kind == "f":
            samples = samples[np.isfinite(samples)]
        minimum = float(samples.min(initial=0))
        maximum = float(samples.max(initial=0))
        if samples.dtype.kind in "iu" and minimum == 0 and 1 < maximum <= 255:
            return cls(0, 255)
        white_levels = [white for white in _STANDARD_WHITE_LEVELS if white / 4 <= maximum <= white]
        return cls(minimum, white_levels[0] if white_levels and minimum == 0 else maximum)

    @classmethod
    def from_union(cls, ranges: Sequence["PixelRange"]) -> Self | None:
        """Return the smallest range that contains all `ranges`, or None if there are none."""
        if not ranges:
            return None
        return cls(min(black for black, _ in ranges), max(white for _, white in ranges))


class DeclaredRange(PixelRange):
    """A range that applies regardless of an image's values."""


_UNIT_RANGE = DeclaredRange(0, 1)
_BYTE_RANGE = DeclaredRange(0, 255)
_UINT16_RANGE = DeclaredRange(0, 65535)


def _match_standard_range(values: np.ndarray) -> DeclaredRange | None:
    """Return the only standard range that explains the finite `values`, if there is one."""
    minimum = float(values.min(initial=0))
    maximum = float(values.max(initial=0))
    if values.dtype.kind in "iu":
        if minimum == 0 and maximum <= 255:
            return _BYTE_RANGE
        return _UINT16_RANGE if values.dtype == np.uint16 and maximum >= 2**14 else None
    if minimum < -_MAX_OVERSHOOT * maximum or maximum > 255 * (1 + _MAX_OVERSHOOT):
        return None
    if maximum >= _MIN_FLOAT_BYTE_MAXIMUM:
        return _BYTE_RANGE
    is_integral = np.array_equal(values, values.round())
    if maximum > 1 + _MAX_OVERSHOOT:
        return _BYTE_RANGE if is_integral else None
    is_binary = is_integral and maximum == 1 and not values.all()
    return None if is_binary else _UNIT_RANGE


def resolve_array_range(
    samples: np.ndarray, pixel_range: Sequence[float] | None
) -> DeclaredRange | None:
    """Return the range of an image in memory, which is never stretched to its own values.

    Args:
        pixel_range: The user's `DeclaredRange`, or else the range of the training images.
    """
    _check_samples(samples)
    if samples.dtype == bool:
        return _UNIT_RANGE
    if isinstance(pixel_range, DeclaredRange):
        return pixel_range
    if samples.dtype == np.uint8:
        return None
    training_range = None if pixel_range is None else DeclaredRange(*pixel_range)
    if training_range in (_UNIT_RANGE, _BYTE_RANGE):
        training_range = None
    if training_range and samples.dtype == np.uint16:
        return training_range
    colors = np.atleast_3d(samples)
    colors = colors[..., : 3 if colors.shape[2] >= 3 else 1]
    values = colors if np.isfinite(colors).all() else colors[np.isfinite(colors)]
    standard_range = _match_standard_range(values)
    # The training range does not apply if it maps all of the standard range to black.
    if standard_range and not (
        training_range and training_range.white - training_range.black < 128 * standard_range.white
    ):
        return standard_range
    if training_range:
        return training_range
    raise InputError(
        f"The range of a {samples.dtype} image with values from {values.min():g} to "
        f"{values.max():g} is ambiguous. Give Predictor a pixel_range, such as (0, 1) or "
        "(0, 255), or convert the image to uint8. Do not normalize it."
    )


def _select_range(samples: np.ndarray, pixel_range: Sequence[float] | None) -> Sequence[float]:
    if isinstance(pixel_range, DeclaredRange):
        return pixel_range
    estimated_range = PixelRange.from_samples(samples)
    # An image that `pixel_range` would saturate or turn black comes from another type of source.
    if (
        pixel_range is not None
        and pixel_range[1] / 64 <= estimated_range.white <= 2 * pixel_range[1]
    ):
        return pixel_range
    return estimated_range


def _scale_to_uint8(samples: np.ndarray, pixel_range: Sequence[float] | None) -> np.ndarray:
    if samples.dtype == np.uint8:
        return samples
    black, white = _select_range(samples, pixel_range)
    scaled = (np.nan_to_num(samples.astype(np.float32)) - black) * (255 / (white - black or 1))
    return scaled.clip(0, 255).round().astype(np.uint8)


def _composite_alpha(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Composite over a white background, or over a black one if the foreground is white."""
    if alpha.min() == alpha.max():  # Some programs leave an unused alpha channel at zero.
        return colors
    opacity = alpha / np.float32(max(alpha.max(), 255 if alpha.dtype == np.uint8 else 0))
    foreground_brightness = (colors * opacity).mean() / opacity.mean()
    background = 0 if foreground_brightness > _WHITE_FOREGROUND_THRESHOLD else 255
    return (colors * opacity + background * (1 - opacity)).round().astype(np.uint8)


def _check_samples(samples: np.ndarray) -> None:
    if (
        samples.ndim not in (2, 3)
        or np.atleast_3d(samples).shape[2] > 4
        or samples.dtype.kind not in "buif"
        or not samples.size
    ):
        raise InputError(
            f"Expected (height, width, 3) RGB values, not {samples.dtype} {samples.shape}."
        )


def convert_to_uint8(samples: np.ndarray, pixel_range: Sequence[float] | None = None) -> np.ndarray:
    """Convert grayscale or color samples, with or without alpha, to (height, width, 3) uint8.

    The channel order is unchanged.
    """
    _check_samples(samples)
    samples = np.atleast_3d(samples)
    color_count = 3 if samples.shape[2] >= 3 else 1
    pixels = _scale_to_uint8(samples[..., :color_count], pixel_range)
    if samples.shape[2] > color_count:
        pixels = _composite_alpha(pixels, samples[..., color_count:])
    return pixels if color_count == 3 else pixels.repeat(3, 2)
