"""Differences between two sets of detections for one image, whatever their order."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

type ImageOutputs = Mapping[str, Any]  # A graph's outputs, without the batch axis.


class Tolerance(NamedTuple):
    score: float
    box: float  # In pixels.
    mask: float  # In mean probability.


TOLERANCES = {"fp32": Tolerance(1e-3, 0.5, 1e-3), "fp16": Tolerance(0.03, 8.0, 0.03)}
_NOISE_STD = {"fp32": 0.05, "fp16": 4.0}  # In gray levels: slightly above the rounding error.


def make_input_noise(shape: tuple[int, ...], precision: str) -> np.ndarray:
    """Return seeded noise that changes a model's outputs about as rounding in `precision` does."""
    return _NOISE_STD[precision] * np.random.default_rng(0).standard_normal(shape, np.float32)


def split_by_image(outputs: Mapping[str, Any]) -> list[ImageOutputs]:
    return [
        {name: np.asarray(batch[index]) for name, batch in outputs.items()}
        for index in range(len(outputs["scores"]))
    ]


def compute_differences(
    expected: ImageOutputs, actual: ImageOutputs, tolerance: Tolerance
) -> np.ndarray:
    """Return (n, 3) score, box and mask differences from each expected detection to its nearest."""
    score_errors = abs(expected["scores"][:, None] - actual["scores"])
    box_errors = abs(expected["boxes"][:, None] - actual["boxes"]).max(2)
    box_errors[expected["labels"][:, None] != actual["labels"]] = np.inf
    count = len(box_errors)
    if not box_errors.size:
        return np.full((count, 3), np.inf)
    nearest = np.maximum(score_errors / tolerance.score, box_errors / tolerance.box).argmin(1)
    mask_errors = np.zeros(count)
    if expected.get("masks") is not None:
        # sigmoid(x) = (1 + tanh(x / 2)) / 2
        tanh_errors = np.tanh(expected["masks"] / 2) - np.tanh(actual["masks"][nearest] / 2)
        mask_errors = abs(tanh_errors).mean((1, 2)) / 2
    rows = np.arange(count)
    return np.stack([score_errors[rows, nearest], box_errors[rows, nearest], mask_errors], 1)


def find_matches(expected: ImageOutputs, actual: ImageOutputs, tolerance: Tolerance) -> np.ndarray:
    """Return whether `actual` has each expected detection, within `tolerance`."""
    return (compute_differences(expected, actual, tolerance) <= tolerance).all(1)


def compute_output_error(expected: ImageOutputs, actual: ImageOutputs) -> float:
    """Return the mean distance from an expected detection to its nearest, weighted by score².

    The distance is the score difference plus the mean offset of the box's edges, as a fraction of
    its size. It is at most 1, which is also the distance to a detection of another class.
    """
    boxes = expected["boxes"]
    box_sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2).clip(min=1)
    distances = (abs(boxes[:, None] - actual["boxes"]) / box_sizes[:, None]).mean(2)
    distances += abs(expected["scores"][:, None] - actual["scores"])
    distances[expected["labels"][:, None] != actual["labels"]] = 1
    weights = expected["scores"].astype(np.float64) ** 2 + np.finfo(np.float64).tiny
    return float(np.average(np.fmin(distances, 1).min(1), weights=weights))
