"""Plots of an `Explanation`, in the style of the papers."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from ..visualization.drawing import format_captions
from ..visualization.plots import write_figure
from .discovery import make_file_name
from .explanation import Explanation

_MAX_DRAWN_PATCHES = 700  # A larger grid is subsampled by rows and columns.


def _compute_panel_size(image: np.ndarray, width: float = 3.4) -> tuple[float, float]:
    """Return a panel's width and height in inches, including its title."""
    return width, width * np.clip(image.shape[0] / image.shape[1], 0.3, 2) + 0.35


def _draw_panel(panel: Any, image: np.ndarray, title: str, box: np.ndarray | None = None) -> None:
    height, width = image.shape[:2]
    panel.imshow(image, extent=(0, width, height, 0))
    panel.set(title=title, xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    if box is not None:
        box_size = box[2:] - box[:2]
        panel.add_patch(Rectangle(tuple(box[:2]), *box_size, fill=False, color="lime", lw=1.5))


def _draw_attention(explanation: Explanation, attention_maps: np.ndarray, path: Path) -> None:
    result = explanation.result
    with write_figure(path, 2, len(attention_maps), _compute_panel_size(result.image)) as axes:
        for column, title in enumerate(format_captions(result.names, result.scores)):
            _draw_panel(axes[0, column], result.image, title, result.boxes[column])
            _draw_panel(axes[1, column], attention_maps[column], "attention", result.boxes[column])


def _draw_sampling(explanation: Explanation, points: np.ndarray, path: Path) -> None:
    assert explanation.weights is not None and explanation.references is not None
    result = explanation.result
    titles = format_captions(result.names, result.scores)
    style = {"cmap": "plasma", "norm": Normalize(0, explanation.weights.max())}
    level_count = points.shape[2]
    with write_figure(path, len(points), level_count, _compute_panel_size(result.image)) as axes:
        for (row, level), panel in np.ndenumerate(axes):
            _draw_panel(panel, result.image, f"{titles[row]}, level {level + 1}", result.boxes[row])
            weights = explanation.weights[row, :, level].ravel()
            order = weights.argsort()  # The largest weight is drawn last, on top.
            x, y = points[row, :, level].reshape(-1, 2)[order].T
            markers = panel.scatter(x, y, 22, weights[order], edgecolors="white", lw=0.4, **style)
            panel.plot(*explanation.references[row, :2], "+", color="lime", ms=12, mew=2)
        label = "attention weight; + is the reference point"
        axes[0, 0].figure.colorbar(markers, ax=axes, shrink=0.7, label=label)


def _draw_patches(explanation: Explanation, patches: dict[int, np.ndarray], path: Path) -> None:
    image = explanation.result.image
    with write_figure(path, 1, len(patches), _compute_panel_size(image, 5)) as axes:
        for panel, (stage, boxes) in zip(axes[0], patches.items(), strict=True):
            step = int(np.ceil(np.sqrt(boxes.shape[0] * boxes.shape[1] / _MAX_DRAWN_PATCHES)))
            subsampling_note = f", one patch in {step}×{step}" if step > 1 else ""
            _draw_panel(panel, image, f"stage {stage}{subsampling_note}")
            polygons = boxes[::step, ::step].reshape(-1, 4)[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
            panel.add_collection(PolyCollection(list(polygons), fc="none", ec="crimson", lw=0.7))


def list_plot_paths(output_directory: Path, stem: str) -> list[Path]:
    """Return the paths of the attention, sampling and patches plots, in that order."""
    return [
        output_directory / make_file_name(stem, f"_{plot_name}.png")
        for plot_name in ("attention", "sampling", "patches")
    ]


def draw_explanation(explanation: Explanation, output_directory: Path, stem: str) -> list[Path]:
    """Write each plot for which `explanation` has data, and return their paths."""
    plots: list[tuple[Any, Any]] = [
        (_draw_attention, explanation.attention),
        (_draw_sampling, explanation.points),
        (_draw_patches, explanation.patches or None),
    ]
    written_paths = []
    for (draw_plot, data), path in zip(plots, list_plot_paths(output_directory, stem), strict=True):
        if data is not None:
            draw_plot(explanation, data, path)
            written_paths.append(path)
    return written_paths
