"""The `convert` command."""

from argparse import Namespace
from pathlib import Path

from .arguments import Subparsers, add_command
from .framework import import_framework


def add_convert_parser(subparsers: Subparsers) -> None:
    summary = "convert other projects' weights and configs to this package's format"
    parser = add_command(subparsers, "convert", run_convert, summary)
    parser.add_argument("weights", nargs="?", help="a file, URL or Hugging Face name")
    parser.add_argument(
        "--config", help="an MMDetection config is converted, and written beside the weights"
    )
    parser.add_argument("--out", type=Path, required=True, help="the .pth file")


def run_convert(options: Namespace) -> None:
    import_framework()
    from ..checkpoints.conversion import convert_model

    print(*convert_model(options.weights, options.config, options.out), sep="\n")
