import numpy as np
import pytest
from scipy import stats

from detr_plugins.leaderboard.ranking import rank_rows


def test_paired_test_separates_consistent_gain_from_noise():
    random = np.random.default_rng(0)
    base_aps = random.normal(0.5, 0.05, 1000)  # Its spread is far larger than the differences.
    bootstrap_aps = {
        "a": base_aps + 0.011,
        "b": base_aps + 0.001,
        "c": base_aps + random.normal(0, 0.01, 1000),
    }
    rows = [
        {"name": name, "AP": aps.mean(), "resampled_AP": aps.tolist()}
        for name, aps in bootstrap_aps.items()
    ]
    first, second, third = rank_rows(rows)
    assert first["AP_interval"] == pytest.approx([0.511 - 0.098, 0.511 + 0.098], abs=0.015)
    assert second["p_value"] < 0.01
    assert third["p_value"] > 0.5


IMAGE_COUNT = 72
SAMPLE_COUNT = 400


def simulate_row(random, image_weights, difficulties, seed_count, seed_std, expected_ap):
    """Score seeds on images. The noise is of the image, model and image, seed, and seed and image."""
    scores = (
        expected_ap
        + difficulties
        + random.normal(0, 0.05, IMAGE_COUNT)
        + random.normal(0, seed_std, (seed_count, 1))
        + random.normal(0, 0.05, (seed_count, IMAGE_COUNT))
    )
    row = {"AP": scores.mean(), "resampled_AP": image_weights @ scores.mean(0)}
    if seed_count > 1:
        row |= {"seed_count": seed_count, "AP_std": scores.mean(1).std(ddof=1)}
    return row


def simulate_rankings(seed_counts, seed_stds, gain=0.0, trial_count=500):
    """Yield the unranked rows of two models. The first has the expected AP 0.4 + `gain`."""
    random = np.random.default_rng(0)
    probabilities = np.full(IMAGE_COUNT, 1 / IMAGE_COUNT)
    image_weights = random.multinomial(IMAGE_COUNT, probabilities, SAMPLE_COUNT) / IMAGE_COUNT
    for _ in range(trial_count):
        difficulties = random.normal(0, 0.15, IMAGE_COUNT)
        yield [
            simulate_row(random, image_weights, difficulties, *model)
            for model in zip(seed_counts, seed_stds, (0.4 + gain, 0.4), strict=True)
        ]


def compute_rejection_rate(rankings):
    return np.mean([rank_rows(rows)[1]["p_value"] < 0.05 for rows in rankings])


@pytest.mark.parametrize(
    ("seed_counts", "seed_stds"),
    [
        ((2, 2), (0.05, 0.05)),
        ((3, 3), (0.05, 0.05)),
        ((3, 3), (0.05, 0.005)),
        ((3, 3), (0.001, 0.001)),
        ((5, 5), (0.01, 0.01)),
        ((2, 5), (0.05, 0.025)),
        ((1, 3), (0.05, 0.05)),
    ],
)
def test_at_most_7_percent_of_equal_models_are_called_different(seed_counts, seed_stds):
    assert compute_rejection_rate(simulate_rankings(seed_counts, seed_stds)) <= 0.07


def test_simulation_exposes_a_test_that_ignores_seeds():
    rankings = simulate_rankings((3, 3), (0.05, 0.05), trial_count=100)
    without_seeds = ([row | {"AP_std": 0} for row in rows] for rows in rankings)
    assert compute_rejection_rate(without_seeds) > 0.5


@pytest.mark.parametrize(("seed_count", "gain"), [(3, 0.09), (5, 0.06)])
def test_real_difference_is_detected(seed_count, gain):
    rankings = simulate_rankings((seed_count, seed_count), (0.02, 0.02), gain, trial_count=100)
    assert compute_rejection_rate(rankings) >= 0.8


def test_interval_covers_the_expected_ap():
    rankings = simulate_rankings((3, 3), (0.05, 0.05), trial_count=300)
    intervals = [rank_rows(rows[:1])[0]["AP_interval"] for rows in rankings]
    assert 0.93 <= np.mean([low <= 0.4 <= high for low, high in intervals]) < 1


def test_without_image_noise_the_statistics_are_welchs_and_students():
    seed_aps = [[0.50, 0.54, 0.47], [0.45, 0.46, 0.43]]
    rows = [
        {
            "AP": np.mean(aps),
            "AP_std": np.std(aps, ddof=1),
            "seed_count": 3,
            "resampled_AP": [np.mean(aps)] * 10_000,
        }
        for aps in seed_aps
    ]
    first, second = rank_rows(rows)
    expected_p_value = stats.ttest_ind(*seed_aps, equal_var=False).pvalue
    assert second["p_value"] == pytest.approx(expected_p_value, abs=0.001)
    expected_interval = stats.ttest_1samp(seed_aps[0], 0).confidence_interval()
    assert first["AP_interval"] == pytest.approx(expected_interval, abs=0.001)


def test_row_of_one_seed_says_that_it_cannot_cover_seeds():
    rows = [
        {"AP": 0.5, "resampled_AP": [0.5], "seed_count": 2, "AP_std": 0.1},
        {"AP": 0.4, "resampled_AP": [0.4], "seed_count": 1},
        {"AP": 0.3, "resampled_AP": [0.3], "note": "a checkpoint"},
    ]
    several_seeds, one_seed, checkpoint = rank_rows(rows)
    assert "note" not in several_seeds
    assert one_seed["note"].startswith("one seed, so its interval cannot cover")
    assert checkpoint["note"] == f"a checkpoint; {one_seed['note']}"
