"""leaderboard.html: sortable tables and embedded plots, in one file that needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..visualization.pages import EmbeddedImage, write_page
from .columns import COLUMNS, Column, format_caption, format_flag, select_columns
from .entries import Row


def _format_run_directory(directory: str) -> str:
    """Return runs/SETTING/SEED, so that a shared page does not show where --out was."""
    return "/".join(Path(directory).parts[-3:])


_ROW_COLUMNS = {  # Sorting changes which row is above.
    **COLUMNS,
    "p_value": COLUMNS["p_value"]._replace(heading="p, against the previous rank"),
}
_RUN_COLUMNS = {
    "name": COLUMNS["name"],
    "setting": COLUMNS["setting"]._replace(heading="Setting"),
    "seed": Column("Seed", str),
    "chosen": Column("Chosen", format_flag, is_text=True),
    **{key: COLUMNS[key] for key in ("validation_AP", "AP", "training_seconds")},
    "training_images_per_second": COLUMNS["training_images_per_second"],
    "directory": Column("Directory", _format_run_directory, is_text=True),
    "error": COLUMNS["error"],
}


class _Cell(NamedTuple):
    text: str
    number: float | None  # The sort key in a column of numbers.
    is_text: bool


class _Table(NamedTuple):
    columns: list[Column]
    rows: list[list[_Cell]]


def _make_cell(column: Column, value: Any) -> _Cell:
    number = value[0] if isinstance(value, list) else value  # An interval sorts by its lower bound.
    return _Cell(column.format_cell(value), None if column.is_text else number, column.is_text)


def _make_table(rows: Sequence[Row], all_columns: Mapping[str, Column]) -> _Table:
    columns = select_columns(rows, all_columns, all_columns)
    cells = [[_make_cell(column, row.get(key)) for key, column in columns.items()] for row in rows]
    return _Table(list(columns.values()), cells)


def _make_class_table(rows: Sequence[Row]) -> _Table:
    """Return a row for each class, with a column for each ranked model."""
    columns = {"class": Column("Class", str, is_text=True)}
    class_rows: dict[str, Row] = {}
    for row in rows:
        if rank := row.get("rank"):
            columns[str(rank)] = Column(row["name"])
            for name, ap in row["AP_by_class"].items():
                class_rows.setdefault(name, {"class": name})[str(rank)] = ap
    return _make_table(list(class_rows.values()), columns)


def _make_run_table(rows: Sequence[Row]) -> _Table:
    run_rows = []
    for row in rows:
        for run in row.get("runs", ()):
            setting = {key: run["settings"][key] for key in row["grid"] or ()}
            run_rows.append({**run, "name": row["name"], "setting": setting or None})
    return _make_table(run_rows, _RUN_COLUMNS)


def write_leaderboard_page(
    rows: Sequence[Row], protocol: dict, plot_paths: Mapping[str, Path], path: Path
) -> None:
    """Write the page. `plot_paths` has the PNG files to embed, by their captions."""
    write_page(
        path,
        "leaderboard.html",
        "Leaderboard",
        caption=format_caption(rows, protocol),
        ranking=_make_table(rows, _ROW_COLUMNS),
        classes=_make_class_table(rows),
        runs=_make_run_table(rows),
        plots=[
            EmbeddedImage(plot_path.read_bytes(), "image/png", caption)
            for caption, plot_path in plot_paths.items()
        ],
    )
