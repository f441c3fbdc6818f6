"""The `leaderboard` command."""

import sys
from argparse import Namespace
from pathlib import Path

from .arguments import PRECISIONS, Subparsers, add_command, add_data_arguments
from .framework import import_framework


def add_leaderboard_parser(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers, "leaderboard", run_leaderboard, "train and rank models on one data set"
    )
    parser.add_argument("models", type=Path, help="a YAML or JSON list; see docs/leaderboard.md")
    add_data_arguments(parser)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="fp32", help="for scoring, not for training"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--dry-run", action="store_true", help="validate the list and show its training runs"
    )
    parser.add_argument(
        "--slurm",
        nargs="+",
        metavar="KEY=VALUE",
        help="train in Slurm jobs with these submitit parameters, such as time=240 partition=gpu",
    )


def run_leaderboard(options: Namespace) -> int:
    import_framework()
    from rich.console import Console

    from ..leaderboard.builder import LeaderboardOptions, list_runs, make_leaderboard
    from ..leaderboard.slurm import parse_slurm_parameters
    from ..leaderboard.tables import make_run_table, make_terminal_table
    from ..leaderboard.writing import PAGE_NAME

    leaderboard_options = LeaderboardOptions(
        models_path=options.models,
        data=options.data,
        split=options.split,
        precision=options.precision,
        output_directory=options.out,
        crowds_as_objects=options.crowds_as_objects,
        slurm_parameters=options.slurm and parse_slurm_parameters(options.slurm),
    )
    console = Console(width=None if sys.stdout.isatty() else 200)
    if options.dry_run:
        runs = list_runs(leaderboard_options)
        console.print(make_run_table(runs) if runs else "The list is valid, and trains no model.")
        return 0
    rows, protocol = make_leaderboard(leaderboard_options, lambda line: print(line, flush=True))
    console.print(make_terminal_table(rows, protocol))
    print(f"Open {options.out / PAGE_NAME}. Markdown, LaTeX, CSV and JSON are beside it.")
    return 1 if any("error" in row for row in rows) else 0
