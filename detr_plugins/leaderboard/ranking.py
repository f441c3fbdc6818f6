"""Sorts rows by AP, with confidence intervals and significance tests over images and seeds.

The error from the choice of images is a paired bootstrap. The error of a mean over seeds has
Student's t distribution, because a few seeds are too few to resample. Their samples are added.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

from .entries import Row, add_note

_ONE_SEED_NOTE = "one seed, so its interval cannot cover the variation between seeds"


def _get_seed_count(row: Row) -> int:
    return row.get("seed_count", 1)


def _sample_seed_error(variance: float, degrees_of_freedom: float, sample_count: int) -> np.ndarray:
    """Return evenly spaced quantiles of a t distribution, scaled by `variance` and shuffled."""
    if not variance:
        return np.zeros(sample_count)
    ranks = np.random.RandomState(0).permutation(sample_count)
    return variance**0.5 * stdtrit(degrees_of_freedom, (ranks + 0.5) / sample_count)


def _estimate_mean_error(row: Row) -> tuple[float, float]:
    """Return the variance of the row's mean over seeds, and its degrees of freedom."""
    seed_count = _get_seed_count(row)
    return row.get("AP_std", 0) ** 2 / seed_count, seed_count - 1


def _estimate_difference_error(first_row: Row, second_row: Row) -> tuple[float, float]:
    """Return the variance from seeds of the difference of two rows, and its degrees of freedom."""
    smaller_row, larger_row = sorted((first_row, second_row), key=_get_seed_count)
    smaller_variance, smaller_degrees = _estimate_mean_error(smaller_row)
    larger_variance, larger_degrees = _estimate_mean_error(larger_row)
    if not smaller_degrees:  # If the models are equal, the one seed varies as the other row's do.
        return larger_variance + larger_row.get("AP_std", 0) ** 2, larger_degrees
    variance = smaller_variance + larger_variance
    if not variance:
        return 0, smaller_degrees
    welch_degrees = variance**2 / (
        smaller_variance**2 / smaller_degrees + larger_variance**2 / larger_degrees
    )
    # Welch's estimate is too high if the row with fewer seeds has a small variance by chance.
    return variance, min(welch_degrees, 2 * smaller_degrees)


def _compute_interval(row: Row) -> list[float]:
    aps = np.array(row["resampled_AP"], float)
    aps += _sample_seed_error(*_estimate_mean_error(row), len(aps))
    return np.quantile(aps, [0.025, 0.975]).clip(0, 1).tolist()


def _compute_p_value(first_row: Row, second_row: Row) -> float:
    """Return the two-sided p-value of the hypothesis that the rows' expected APs are equal."""
    differences = np.subtract(first_row["resampled_AP"], second_row["resampled_AP"], dtype=float)
    sample_count = len(differences)
    seed_error = _estimate_difference_error(first_row, second_row)
    differences += _sample_seed_error(*seed_error, sample_count)
    tail_count = min((differences <= 0).sum(), (differences >= 0).sum())
    return min(2 * (int(tail_count) + 1) / (sample_count + 1), 1.0)


def rank_rows(rows: Sequence[Row]) -> list[Row]:
    """Return copies by descending AP, each with its 95% interval and a test against the previous.

    Rows without an AP come last, and have no rank.
    """
    scored_rows = [dict(row) for row in rows if row.get("AP") is not None]
    scored_rows.sort(key=lambda row: -row["AP"])
    for previous_row, row in pairwise(scored_rows):
        row["p_value"] = _compute_p_value(previous_row, row)
    has_trained_rows = any("seed_count" in row for row in scored_rows)
    for rank, row in enumerate(scored_rows, 1):
        row.update(rank=rank, AP_interval=_compute_interval(row))
        del row["resampled_AP"]
        if has_trained_rows and _get_seed_count(row) == 1:  # Otherwise, the caption says so.
            row.update(add_note(row, _ONE_SEED_NOTE))
    return scored_rows + [dict(row) for row in rows if row.get("AP") is None]
