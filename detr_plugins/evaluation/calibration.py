"""Calibrates detection scores against labels that are mostly correct."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

# The fraction of correct detections that are assumed to lack a correct label. Without it, label
# errors would cap the probability of every detection.
UNLABELED_RATE = 0.1
_PRIOR_PRECISION = 1.0  # Of the Gaussian prior on the slope and the bias.
_MIN_SLOPE = 0.25  # A higher score always gives higher odds.
_LOGIT_RESOLUTION = 0.05
_MAX_LOGIT = 12.0


def _fit_platt_scaling(logits: np.ndarray, is_matched: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the MAP slope and bias. The logits are binned, so iterations take constant time."""
    bins, bin_indices = np.unique(np.round(logits / _LOGIT_RESOLUTION), return_inverse=True)
    features = np.stack([bins * _LOGIT_RESOLUTION, np.ones(len(bins))], 1)
    matched_counts = np.bincount(bin_indices, is_matched, len(bins))
    unmatched_counts = np.bincount(bin_indices, ~is_matched, len(bins))

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = features @ parameters
        probabilities = expit(log_odds)
        unmatched_probabilities = 1 - (1 - UNLABELED_RATE) * probabilities
        offset = parameters - prior
        loss = matched_counts @ np.logaddexp(0, -log_odds)
        loss -= unmatched_counts @ np.log(unmatched_probabilities)
        loss += _PRIOR_PRECISION * offset @ offset / 2
        residuals = unmatched_counts * (1 / unmatched_probabilities - 1) - matched_counts
        return loss, (residuals * (1 - probabilities)) @ features + _PRIOR_PRECISION * offset

    bounds = [(_MIN_SLOPE, None), (None, None)]
    return minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds).x


def _split_by_group(groups: np.ndarray) -> dict[int, np.ndarray]:
    """Return the indices of each value of the non-negative integers `groups`."""
    order = np.argsort(groups, kind="stable")
    indices = np.split(order, np.cumsum(np.bincount(groups))[:-1])
    return {group: members for group, members in enumerate(indices) if len(members)}


def calibrate_log_odds(
    scores: np.ndarray, is_matched: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return the log odds that each detection is a real object of its class, by Platt scaling.

    Args:
        scores: The model's scores, from 0 to 1.
        is_matched: Whether each detection matches a label.
        groups: Each group gets its own fit, whose prior is the fit of all detections.
    """
    logits = logit(scores.astype(float)).clip(-_MAX_LOGIT, _MAX_LOGIT)
    pooled_parameters = _fit_platt_scaling(logits, is_matched, prior=np.array([1.0, 0.0]))
    log_odds = np.empty(len(scores))
    for indices in _split_by_group(groups).values():
        slope, bias = _fit_platt_scaling(logits[indices], is_matched[indices], pooled_parameters)
        log_odds[indices] = slope * logits[indices] + bias
    return log_odds.clip(-_MAX_LOGIT, _MAX_LOGIT)
