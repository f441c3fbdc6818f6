import numpy as np
from scipy.special import expit

from detr_plugins.evaluation.calibration import calibrate_log_odds


def test_calibration_recovers_each_groups_probabilities_despite_label_noise():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 40_000)
    groups = rng.choice([0, 5], len(logits))
    expected = expit(np.where(groups == 0, 2 * logits + 3, 0.7 * logits - 1))
    is_matched = rng.random(len(logits)) < 0.9 * expected
    actual = expit(calibrate_log_odds(expit(logits), is_matched, groups))
    assert abs(actual - expected).max() < 0.02


def test_odds_are_finite_and_increase_with_the_score_whatever_the_labels():
    scores = np.array([0, 0.1, 0.5, 0.9, 1])
    for is_matched in ([1, 1, 1, 0, 0], [0] * 5, [1] * 5):
        log_odds = calibrate_log_odds(scores, np.array(is_matched, bool), np.zeros(5, int))
        assert np.isfinite(log_odds).all()
        assert (np.diff(log_odds) > 0).all()
