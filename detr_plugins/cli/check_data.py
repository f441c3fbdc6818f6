"""The `check-data` command. It does not import torch."""

import json
from argparse import Namespace
from pathlib import Path

from .arguments import DATA_HELP, Subparsers, add_command, add_crowds_argument


def add_check_data_parser(subparsers: Subparsers) -> None:
    summary = "show what is read from a data set, and what is repaired"
    parser = add_command(subparsers, "check-data", run_check_data, summary)
    parser.add_argument(
        "paths", type=Path, nargs="+", metavar="path", help=f"{DATA_HELP}; several are concatenated"
    )
    add_crowds_argument(parser)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="draw some labeled images here")


def _draw_splits(splits: dict, output_directory: Path) -> None:
    """Draw samples of each split that has image files, and add a note to the split."""
    from ..data.summary import draw_samples
    from ..outputs import OutputType, check_output

    splits_by_path = {
        output_directory / f"labels_{name}.jpg": split
        for name, split in splits.items()
        if any(image.path for image in split.annotations.images)
    }
    for path in splits_by_path:
        check_output(path, OutputType.IMAGE, option="--draw")
    for path, (annotations, notes) in splits_by_path.items():
        draw_samples(annotations, path)
        notes.append(f"some images are drawn in {path}")


def _print_split_summary(name: str, summary: dict) -> None:
    from ..data.discovery.file_report import escape_unprintable

    box_count = sum(summary["boxes"].values())
    print(f"{name}: {summary['images']} images, {box_count} boxes, in {summary['file']}")
    for class_name, count in summary["boxes"].items():
        print(f"  {count:8}  {escape_unprintable(class_name)}")
    repair_notes = [f"{count} {repair}" for repair, count in summary["repairs"].items()]
    for note in [*repair_notes, *summary["notes"]]:
        print(f"  note: {escape_unprintable(note)}")


def run_check_data(options: Namespace) -> None:
    from ..data.discovery.split_names import UNSPLIT
    from ..data.summary import inspect_data

    splits, file_report = inspect_data(options.paths, options.crowds_as_objects)
    if options.draw:
        _draw_splits(splits, options.draw)
    summaries = {name: split.to_dict() for name, split in splits.items()}
    if options.json:
        for summary in summaries.values():
            summary["account"] = file_report.to_dict()
        print(json.dumps(summaries.get(UNSPLIT, summaries), indent=1))
        return
    for name, summary in summaries.items():
        _print_split_summary(name, summary)
    print(*file_report.format_lines(), sep="\n")
