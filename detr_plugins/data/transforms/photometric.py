"""torchvision's photometric distortion, implemented with OpenCV's faster operations."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cv2
import numpy as np

# Takes a uint8 BGR crop, and a thumbnail of the full image, which provides global statistics.
type ColorOp = Callable[[np.ndarray, np.ndarray], np.ndarray]

_BGR_LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299])
_HUE_PERIOD = 180  # In OpenCV's uint8 HSV.


def _adjust_brightness(factor: float, pixels: np.ndarray, thumbnail: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(pixels, factor, pixels, 0, 0)


def _adjust_contrast(factor: float, pixels: np.ndarray, thumbnail: np.ndarray) -> np.ndarray:
    mean_luma = _BGR_LUMA_WEIGHTS @ cv2.mean(thumbnail)[:3]
    return cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * mean_luma)


def _adjust_saturation(factor: float, pixels: np.ndarray, thumbnail: np.ndarray) -> np.ndarray:
    return cv2.transform(pixels, factor * np.eye(3) + (1 - factor) * _BGR_LUMA_WEIGHTS)


def _adjust_hue(factor: float, pixels: np.ndarray, thumbnail: np.ndarray) -> np.ndarray:
    """Shift the hue by `factor`, a fraction of the hue circle."""
    hue, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV))
    lookup_table = ((np.arange(256) + round(factor * _HUE_PERIOD)) % _HUE_PERIOD).astype(np.uint8)
    hsv = cv2.merge([cv2.LUT(hue, lookup_table), saturation, value])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)


def _permute_channels(
    rgb_order: list[int], pixels: np.ndarray, thumbnail: np.ndarray
) -> np.ndarray:
    planes = cv2.split(pixels)
    return cv2.merge([planes[2 - channel] for channel in reversed(rgb_order)])


def build_color_ops(params: Mapping[str, Any]) -> list[ColorOp]:
    """Return the operations for the `params` that `RandomPhotometricDistort` sampled, in order."""
    permutation = params["channel_permutation"]
    contrast_factor = params["contrast_factor"]
    calls: list[tuple[Callable, Any]] = [
        (_adjust_brightness, params["brightness_factor"]),
        (_adjust_contrast, contrast_factor if params["contrast_before"] else None),
        (_adjust_saturation, params["saturation_factor"]),
        (_adjust_hue, params["hue_factor"]),
        (_adjust_contrast, None if params["contrast_before"] else contrast_factor),
        (_permute_channels, None if permutation is None else permutation.tolist()),
    ]
    return [partial(function, argument) for function, argument in calls if argument is not None]
