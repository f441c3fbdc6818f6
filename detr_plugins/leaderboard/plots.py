"""A leaderboard's plots. A row has the same color in each."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..visualization.plots import write_figure
from .columns import list_training_hardware, replace_unprintable
from .entries import Row

_AXES_SIZE = (8, 4.5)


def _format_label(row: Row) -> str:
    return f"{row['rank']}. {replace_unprintable(row['name'])[:40]}"


def _get_color(row: Row) -> str:
    return f"C{row['rank'] - 1}"


def plot_ap_against_latency(rows: Sequence[Row], protocol: dict, path: Path) -> None:
    timed_rows = [row for row in rows if row.get("latency_ms") and row.get("rank")]
    with write_figure(path, axes_size=_AXES_SIZE) as axes_grid:
        axes = axes_grid[0, 0]
        for row in timed_rows:
            axes.plot(row["latency_ms"], row["AP"], "o", color=_get_color(row))
            axes.vlines(row["latency_ms"], *row["AP_interval"], color=_get_color(row))
        if timed_rows:
            labels = list(map(_format_label, timed_rows))
            axes.figure.legend(axes.lines, labels, loc="outside right upper")
        max_latency_ms = max((row["latency_ms"] for row in timed_rows), default=1)
        axes.set_xlim(0, 1.05 * max_latency_ms)
        axes.set_xlabel(f"latency at batch 1, ms ({protocol['hardware']})")
        axes.set_ylabel("AP, with 95% interval")
        axes.grid(alpha=0.3)


def get_validation_curves(row: Row) -> list[list]:
    """Return the (seconds, AP) pairs of each seed of a ranked row's chosen setting."""
    runs = row.get("runs", ()) if row.get("rank") else ()
    return [run["validation_curve"] for run in runs if run["chosen"] and run["validation_curve"]]


def align_curves(curves: Sequence[list]) -> tuple[np.ndarray, np.ndarray]:
    """Return common times in seconds, and the (curves, times) AP, which is interpolated linearly.

    The times begin once every seed has been validated. A seed that has ended keeps its last AP.
    """
    arrays = [np.array(curve).T for curve in curves]
    times = np.unique(np.concatenate([seconds for seconds, _ in arrays]))
    times = times[times >= max(seconds[0] for seconds, _ in arrays)]
    return times, np.array([np.interp(times, seconds, aps) for seconds, aps in arrays])


def plot_ap_against_training_time(rows: Sequence[Row], path: Path) -> None:
    """Plot the mean and the range over seeds, for `rows` that all have validation curves."""
    with write_figure(path, axes_size=_AXES_SIZE) as axes_grid:
        axes = axes_grid[0, 0]
        for row in rows:
            seconds, aps = align_curves(get_validation_curves(row))
            minutes = seconds / 60
            color = _get_color(row)
            axes.plot(minutes, aps.mean(0), color=color, marker="o", markevery=[-1])
            # The edge shows the range of a single validation, whose band has no area.
            axes.fill_between(minutes, aps.min(0), aps.max(0), color=color, alpha=0.2, linewidth=2)
        axes.figure.legend(axes.lines, list(map(_format_label, rows)), loc="outside right upper")
        axes.set_xlim(left=0)
        axes.set_xlabel(f"training time, minutes ({' and '.join(list_training_hardware(rows))})")
        axes.set_ylabel("validation AP, with the range over seeds")
        axes.grid(alpha=0.3)
