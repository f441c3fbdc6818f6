"""Matplotlib plots, saved without a display."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from ..outputs import MARKER, OutputType, atomic_write
from .fonts import resolve_text_and_font

_MAX_BAR_COUNT = 60


@contextmanager
def write_figure(
    path: Path, row_count: int = 1, column_count: int = 1, axes_size: tuple[float, float] = (5, 3.6)
) -> Iterator[np.ndarray]:
    """Yield a (row_count, column_count) array of axes, and save the figure as a PNG on exit.

    `axes_size` is the (width, height) of each, in inches.
    """
    with matplotlib.rc_context({"text.parse_math": False}):  # A name with $ is not a formula.
        figure_size = (axes_size[0] * column_count, axes_size[1] * row_count)
        figure = Figure(figsize=figure_size, layout="constrained")
        yield figure.subplots(row_count, column_count, squeeze=False)
        for artist in figure.findobj(Text):
            if not artist.get_text().isascii():
                text, font_path = resolve_text_and_font(artist.get_text())
                font = FontProperties(fname=font_path, size=artist.get_fontsize())
                artist.set(text=text, fontproperties=font)
        with atomic_write(path, OutputType.IMAGE) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=110, metadata={"Comment": MARKER})


def plot_curves(
    subplots: Mapping[str, Mapping[str, Any]], path: Path, x_label: str = "epoch"
) -> None:
    """Plot `subplots` in a row. It maps each title to named curves, which are lists of (x, y)."""
    with write_figure(path, column_count=len(subplots)) as axes_grid:
        for axes, (title, curves) in zip(axes_grid[0], subplots.items(), strict=True):
            for name, points in curves.items():
                if len(points):
                    marker = "." if len(points) < 60 else None
                    axes.plot(*zip(*points, strict=True), marker=marker, label=name)
            axes.set(xlabel=x_label, title=title)
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()


def plot_bars(values: Mapping[str, float], title: str, path: Path) -> None:
    """Plot a horizontal bar for each value, or only for the lowest if there are too many."""
    if len(values) > _MAX_BAR_COUNT:
        title = f"{title}, the lowest {_MAX_BAR_COUNT} of {len(values)}"
        values = dict(sorted(values.items(), key=lambda item: item[1])[:_MAX_BAR_COUNT])
    with write_figure(path, axes_size=(6.5, 1 + 0.3 * len(values))) as axes_grid:
        axes = axes_grid[0, 0]
        bars = axes.barh(range(len(values)), list(values.values()))
        axes.bar_label(bars, fmt="%.3f", padding=3)
        label_style = {"ha": "right", "va": "center", "transform": axes.get_yaxis_transform()}
        for index, name in enumerate(values):  # Tick labels would lose their fonts on drawing.
            axes.text(-0.01, index, name[:40], **label_style)
        axes.set(title=title, yticks=[])
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
