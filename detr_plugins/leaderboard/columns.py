"""The columns and the caption that all of a leaderboard's tables share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..training.progress import format_duration
from .entries import Row
from .training_spec import format_setting

SIGNIFICANCE_LEVEL = 0.05


class Column(NamedTuple):
    heading: str
    format_value: Callable[[Any], str] = "{:.3f}".format
    is_text: bool = False  # Otherwise its values are numbers, or pairs of them.

    def format_cell(self, value: Any) -> str:
        return "" if value is None else replace_unprintable(self.format_value(value))


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _format_p_value(p_value: float) -> str:
    return f"{p_value:.3f}" + (" (noise)" if p_value >= SIGNIFICANCE_LEVEL else "")


def format_flag(flag: bool) -> str:
    return "yes" if flag else "no"


COLUMNS = {  # By row key.
    "rank": Column("Rank", str),
    "name": Column("Model", str, is_text=True),
    "AP": Column("AP"),
    "AP_without_near_duplicates": Column("AP without near-duplicates"),
    "AP_std": Column("SD over seeds"),
    "seed_count": Column("Seeds", str),
    "AP_interval": Column("95% interval", lambda bounds: "{:.3f} to {:.3f}".format(*bounds)),
    "p_value": Column("p, against the one above", _format_p_value),
    "AP50": Column("AP50"),
    "AP75": Column("AP75"),
    "AP_small": Column("APs"),
    "AP_medium": Column("APm"),
    "AP_large": Column("APl"),
    "mask_AP": Column("Mask AP"),
    "mask_AP_without_near_duplicates": Column("Mask AP without near-duplicates"),
    "mask_AP50": Column("Mask AP50"),
    "PQ": Column("PQ"),
    "published_ap": Column("Published AP"),
    "setting": Column("Chosen setting", format_setting, is_text=True),
    "validation_AP": Column("Validation AP"),
    "training_seconds": Column("Training time", format_duration),
    "training_images_per_second": Column("Training images/s", "{:.1f}".format),
    "parameters": Column("Params, M", lambda count: f"{count / 1e6:.1f}"),
    "GFLOPs": Column("GFLOPs", "{:.1f}".format),
    "latency_ms": Column("Latency, ms", "{:.1f}".format),
    "images_per_second": Column("Images/s", "{:.1f}".format),
    "peak_memory_MiB": Column("Memory, MiB", "{:.0f}".format),
    "attention": Column("Attention", str, is_text=True),
    "compiled": Column("Compiled", format_flag, is_text=True),
    "replayed": Column("Replayed", format_flag, is_text=True),
    "note": Column("Note", str, is_text=True),
    "error": Column("Failed", str, is_text=True),
}


def select_columns(
    rows: Sequence[Row], keys: Iterable[str], columns: Mapping[str, Column] = COLUMNS
) -> dict[str, Column]:
    """Return the columns of `keys`, without those that are empty in all `rows`."""
    return {key: columns[key] for key in keys if any(row.get(key) is not None for row in rows)}


def format_cells(rows: Sequence[Row], keys: Iterable[str]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the cells of each row, without the columns that are empty."""
    columns = select_columns(rows, keys)
    headings = [column.heading for column in columns.values()]
    body = [[column.format_cell(row.get(key)) for key, column in columns.items()] for row in rows]
    return headings, body


def list_training_hardware(rows: Sequence[Row]) -> list[str]:
    """Return the distinct hardware that the runs in `rows` were trained on."""
    runs = [run for row in rows for run in row.get("runs", ())]
    return sorted({run["hardware"] for run in runs if "hardware" in run})


def format_caption(rows: Sequence[Row], protocol: dict) -> str:
    """Describe `protocol`. `outputs.py` recognizes an earlier leaderboard.md by its first words."""
    data = protocol["data"]
    versions = ", ".join(f"{name} {version}" for name, version in protocol["versions"].items())
    coverage = "they cover the choice of images, not of training seeds."
    if any("AP_std" in row for row in rows):
        coverage = (
            "they cover the choice of images, and of training seeds where a row has several. "
            "Such a row's figures are means over its seeds."
        )
    caption = (
        f"{data['file']}: {data['images']} images, fingerprint {data['fingerprint'][:12]}. Strict COCO "
        f"scoring, in {protocol['precision']} on {protocol['hardware']}; {versions}. Intervals and "
        f"p-values come from {protocol['resamples']} paired resamples: {coverage} "
        "Speed and FLOPs are for the first image, with throughput at batch "
        f"{protocol['throughput_batch']}. FLOPs are multiply-adds, attention and sampling included. "
        "Published figures are their authors', and were not measured here."
    )
    if training_hardware := list_training_hardware(rows):
        caption += f" Trained on {' and '.join(training_hardware)}."
    if unknown_classes := ", ".join(protocol.get("classes_left_out", ())):
        caption += f" Left out, as no model knows them: {unknown_classes}."
    if duplicate_count := protocol.get("near_duplicates"):
        caption += f" Near-duplicates of training images: {duplicate_count} of {data['images']}."
    return replace_unprintable(caption)
