"""The `audit` command."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from ..files import is_onnx
from .arguments import (
    WEIGHTS_HELP,
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    add_inference_arguments,
    parse_count,
    parse_fraction,
)
from .framework import import_framework

_PRINTED_FINDING_COUNT = 10


def add_audit_parser(subparsers: Subparsers) -> None:
    """Add the arguments. All but --out and --json go to `detr_plugins.audit` under their names."""
    parser = add_command(subparsers, "audit", run_audit, "rank a data set's probable label errors")
    add_data_arguments(parser)
    parser.add_argument("--weights", required=True, help=WEIGHTS_HELP)
    parser.add_argument("--config", help="needed only if the weights do not identify the model")
    add_device_argument(parser)
    parser.add_argument(
        "--out", type=Path, default="audit", help="a directory for audit.html; by default, audit"
    )
    parser.add_argument(
        "--min-score", type=parse_fraction, help="the lowest score of a finding; by default, 0.05"
    )
    parser.add_argument(
        "--max-crops", type=parse_count, help="the findings on the page; by default, 200"
    )
    parser.add_argument("--size", type=parse_count, help="the images' long edge, in pixels")
    parser.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="predict in tiles of N×N pixels; by default, as in training; 0 disables it",
    )
    add_inference_arguments(parser)
    parser.add_argument("--json", action="store_true")


def _print_result(result: dict) -> None:
    from ..data.discovery.file_report import escape_unprintable
    from ..evaluation.audit_report import collect_notes, describe_classes, format_summary

    print(*result["file_report"], format_summary(result), sep="\n")
    for finding in result["findings"][:_PRINTED_FINDING_COUNT]:
        bbox = [round(value) for value in finding["bbox"]]
        print(
            f"{finding['score']:.2f}  {finding['kind']:11}  "
            f"{escape_unprintable(finding['file_name'])}  {bbox}  {describe_classes(finding)}"
        )
    for note in collect_notes(result):
        print(f"note: {note}")


def run_audit(options: Namespace) -> None:
    if not is_onnx(options.weights):
        import_framework()
    from ..evaluation.audit_report import AUDIT_FILE_NAME
    from ..inference.audit import audit

    arguments = {
        name: value
        for name, value in vars(options).items()
        if name not in ("handler", "out", "json") and value is not None
    }
    report_path = options.out / AUDIT_FILE_NAME
    with redirect_stdout(sys.stderr):  # Log messages must not be mixed into the JSON.
        result = audit(**arguments, report=report_path)
    if options.json:
        print(json.dumps(result, indent=1))
    else:
        _print_result(result)
    print(f"The crops are in {report_path}", file=sys.stderr)
