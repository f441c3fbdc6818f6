"""Writes a leaderboard's files."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..outputs import OutputType, check_output, remove_output, write_text
from .entries import Row
from .page import write_leaderboard_page
from .plots import get_validation_curves, plot_ap_against_latency, plot_ap_against_training_time
from .protocol import FORMAT_VERSION
from .tables import format_csv, format_latex, format_markdown

PAGE_NAME = "leaderboard.html"
_LATENCY_PLOT_NAME = "leaderboard.png"
_TRAINING_PLOT_NAME = "leaderboard_training.png"
_OUTPUT_TYPES = {
    "leaderboard.json": OutputType.LEADERBOARD_JSON,
    "leaderboard.md": OutputType.LEADERBOARD_MARKDOWN,
    "leaderboard.csv": OutputType.LEADERBOARD_CSV,
    "leaderboard.tex": OutputType.LEADERBOARD_LATEX,
    _LATENCY_PLOT_NAME: OutputType.IMAGE,
    _TRAINING_PLOT_NAME: OutputType.IMAGE,
    PAGE_NAME: OutputType.HTML,
}


def _write_plots(rows: Sequence[Row], protocol: dict, output_directory: Path) -> dict[str, Path]:
    """Return the paths of the plots that are not empty, by their captions."""
    plot_paths = {}
    latency_path = output_directory / _LATENCY_PLOT_NAME
    plot_ap_against_latency(rows, protocol, latency_path)
    if any(row.get("latency_ms") for row in rows):
        plot_paths["AP against latency"] = latency_path
    training_path = output_directory / _TRAINING_PLOT_NAME
    if trained_rows := list(filter(get_validation_curves, rows)):
        plot_ap_against_training_time(trained_rows, training_path)
        plot_paths["Validation AP against training time"] = training_path
    else:
        remove_output(training_path, OutputType.IMAGE)  # It would show an earlier leaderboard.
    return plot_paths


def write_leaderboard(rows: Sequence[Row], protocol: dict, output_directory: Path) -> None:
    """Write the tables, the plots and the page."""

    def write_table(name: str, text: str, encoding: str = "utf-8") -> None:
        write_text(output_directory / name, text, _OUTPUT_TYPES[name], encoding)

    content = {"format_version": FORMAT_VERSION, "protocol": protocol, "rows": rows}
    write_table("leaderboard.json", json.dumps(content, indent=1))
    write_table("leaderboard.md", format_markdown(rows, protocol))
    write_table("leaderboard.csv", format_csv(rows), encoding="utf-8-sig")
    write_table("leaderboard.tex", format_latex(rows, protocol))
    plot_paths = _write_plots(rows, protocol, output_directory)
    write_leaderboard_page(rows, protocol, plot_paths, output_directory / PAGE_NAME)


def check_output_paths(output_directory: Path, inputs: Sequence[str | Path | None]) -> None:
    """Raise `InputError` if `write_leaderboard` would replace anything but an earlier leaderboard."""
    for name, output_type in _OUTPUT_TYPES.items():
        check_output(output_directory / name, output_type, inputs)
