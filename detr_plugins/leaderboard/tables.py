"""Formats a leaderboard's table for the terminal, Markdown, CSV and LaTeX. Users' text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from ..outputs import LATEX_MARKER
from .columns import COLUMNS, format_caption, format_cells, replace_unprintable, select_columns
from .entries import Row
from .runs import Run
from .training_spec import format_setting

_TERMINAL_KEYS = (
    *("rank", "name", "AP", "AP_without_near_duplicates", "AP_std", "seed_count", "AP_interval"),
    *("p_value", "AP50", "mask_AP", "PQ", "published_ap", "setting", "training_seconds"),
    *("training_images_per_second", "latency_ms", "attention", "note", "error"),
)
_LATEX_KEYS = (  # They fit the width of a page.
    *("name", "AP", "AP_without_near_duplicates", "seed_count", "AP50", "AP75", "mask_AP", "PQ"),
    *("published_ap", "training_seconds", "training_images_per_second", "parameters", "latency_ms"),
)
_TRAILING_CSV_KEYS = (  # Last, so that older columns keep their index.
    *("mask_AP", "mask_AP50", "PQ"),
    *("AP_without_near_duplicates", "mask_AP_without_near_duplicates", "AP_std", "seed_count"),
    *("setting", "validation_AP", "training_seconds", "training_images_per_second"),
)
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # In braces, these form no ligature, and are no argument of the preceding \\.
        **{character: f"{{{character}}}" for character in "[]*"},
        "-": "-{}",
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


def make_terminal_table(rows: Sequence[Row], protocol: dict) -> Table:
    headings, body = format_cells(rows, _TERMINAL_KEYS)
    table = Table(*headings, caption=Text(format_caption(rows, protocol)), caption_justify="left")
    for cells in body:
        table.add_row(*map(Text, cells))
    return table


def make_run_table(runs: Sequence[Run]) -> Table:
    """Return the terminal table of --dry-run."""
    table = Table("Model", "Setting", "Seed", "Status")
    table.add_column("Directory", overflow="fold")
    for run in runs:
        cells = run.name, format_setting(run.setting), run.seed, run.get_status(), run.directory
        table.add_row(*(Text(replace_unprintable(str(cell))) for cell in cells))
    return table


def _escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$!]|(?<=www)\.|:(?=//)|@", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def format_markdown(rows: Sequence[Row], protocol: dict) -> str:
    headings, body = format_cells(rows, COLUMNS)
    lines = [headings, ["---"] * len(headings)]
    lines += [list(map(_escape_markdown, cells)) for cells in body]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"{table}\n{_escape_markdown(format_caption(rows, protocol))}\n"


def _format_csv_cell(value: Any) -> Any:
    """Convert a setting to text, and quote a string that a spreadsheet would evaluate."""
    if isinstance(value, dict):
        value = format_setting(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def format_csv(rows: Sequence[Row]) -> str:
    leading_keys = [key for key in COLUMNS if key not in ("AP_interval", *_TRAILING_CSV_KEYS)]
    keys = [*leading_keys, "AP_low", "AP_high", *_TRAILING_CSV_KEYS]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(keys)
    for row in rows:
        low, high = row.get("AP_interval", (None, None))
        values = {**row, "AP_low": low, "AP_high": high}
        writer.writerow(_format_csv_cell(values.get(key)) for key in keys)
    return text.getvalue()


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _format_latex_cell(row: Row, key: str) -> str:
    cell = _escape_latex(COLUMNS[key].format_cell(row.get(key)))
    return rf"{cell} $\pm$ {row['AP_std']:.3f}" if key == "AP" and "AP_std" in row else cell


def _format_latex_heading(heading: str) -> str:
    """Put each word on its own line, which keeps the column narrow."""
    words = _escape_latex(heading).split()
    return words[0] if len(words) == 1 else r"\shortstack[r]{" + r"\\".join(words) + "}"


def format_latex(rows: Sequence[Row], protocol: dict) -> str:
    """Return a booktabs `tabular` of the rows that did not fail, with the caption as a comment."""
    table_rows = [row for row in rows if "error" not in row]
    columns = {"name": COLUMNS["name"], **select_columns(table_rows, _LATEX_KEYS)}
    alignments = "".join("l" if column.is_text else "r" for column in columns.values())
    headings = [_format_latex_heading(column.heading) for column in columns.values()]
    body = [[_format_latex_cell(row, key) for key in columns] for row in table_rows]
    lines = [
        f"% {_escape_latex(format_caption(rows, protocol))}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return LATEX_MARKER + "".join(f"{line}\n" for line in lines)
