import pytest
from matplotlib.figure import Figure

from detr_plugins.leaderboard.plots import align_curves, plot_ap_against_latency


def test_latency_axis_extends_beyond_slowest_model(tmp_path, monkeypatch):
    saved_axes = []

    def record_axes(figure, path, **_):
        saved_axes.extend(figure.axes)
        path.touch()

    monkeypatch.setattr(Figure, "savefig", record_axes)
    rows = [
        {"name": "a", "rank": 1, "AP": 0.5, "AP_interval": [0.4, 0.6], "latency_ms": latency_ms}
        for latency_ms in (99, 100)
    ]
    plot_ap_against_latency(rows, {"hardware": "a CPU"}, tmp_path / "p.png")
    assert saved_axes[0].get_xlim() == pytest.approx((0, 105))


def test_curves_of_seeds_are_interpolated_at_common_times():
    seconds, aps = align_curves([[[10, 0.1], [30, 0.5]], [[20, 0.2], [40, 0.4]]])
    assert seconds.tolist() == [20, 30, 40]
    assert aps.tolist() == [pytest.approx([0.3, 0.5, 0.5]), pytest.approx([0.2, 0.3, 0.4])]
