import json

import pytest

from detr_plugins.leaderboard.aggregation import choose_runs, make_trained_row
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.runs import Run

ENTRY = Entry("a", config="c", train={}, seeds=[0, 1], grid={"lr": [1, 2]})


def make_run(directory, lr, seed, validation_ap):
    """Return a run, which is finished unless `validation_ap` is None."""
    run = Run("a", {"lr": lr}, seed, {"config": "c"}, False, directory / f"{lr}_{seed}")
    if validation_ap is not None:
        run.directory.mkdir()
        timing = {"training_seconds": 10 + seed, "training_images_per_second": 4}
        run.result_path.write_text(json.dumps({"validation_AP": validation_ap, **timing}))
    return run


@pytest.fixture
def runs(tmp_path):
    """lr=1 has the best single run, and lr=2 the best mean."""
    values = (1, 0, 0.9), (1, 1, 0.1), (2, 0, 0.5), (2, 1, 0.7)
    return [make_run(tmp_path, *run_values) for run_values in values]


def test_row_averages_the_seeds_of_the_best_mean_validation_ap(runs):
    assert choose_runs(runs) == runs[2:]
    checkpoint_rows = {
        run.directory: {
            "name": "a",
            "weights": "best.pth",
            "AP": ap,
            "AP_by_class": {"x": ap / 2, "y": None},
            "resampled_AP": [ap, 0],
            "attention": "cpu",
        }
        for run, ap in zip(runs[2:], (0.2, 0.4), strict=True)
    }
    row = make_trained_row(ENTRY, runs, checkpoint_rows, {})
    assert row["weights"] is None
    assert row["setting"] == {"lr": 2}
    assert row["AP"] == pytest.approx(0.3)
    assert row["AP_std"] == pytest.approx(0.02**0.5)
    assert row["AP_by_class"] == {"x": pytest.approx(0.15), "y": None}
    assert row["resampled_AP"] == pytest.approx([0.3, 0])
    assert row["validation_AP"] == pytest.approx(0.6)
    assert row["training_seconds"] == 10.5
    assert [(run["seed"], run["settings"]["lr"], run.get("AP")) for run in row["runs"]] == [
        (0, 1, None),
        (1, 1, None),
        (0, 2, 0.2),
        (1, 2, 0.4),
    ]


def test_row_with_a_failed_seed_is_not_scored(runs, tmp_path):
    failed_run = make_run(tmp_path, 2, 2, None)
    runs.append(failed_run)
    assert choose_runs(runs) == []
    row = make_trained_row(ENTRY, runs, {}, {failed_run.directory: "The loss is NaN."})
    assert "AP" not in row
    assert row["error"].startswith("'a', lr=2, seed 2: The loss is NaN.")
    assert str(failed_run.log_path) in row["error"]


def test_row_fails_if_one_checkpoint_cannot_be_measured(runs):
    checkpoint_rows = {runs[2].directory: {"AP": 0.5}, runs[3].directory: {"error": "No weights."}}
    row = make_trained_row(ENTRY, runs, checkpoint_rows, {})
    assert "AP" not in row
    assert row["error"] == "'a', lr=2, seed 1: No weights."
