"""The `train` command."""

import time
from argparse import ArgumentParser, Namespace

from ..errors import InputError
from .arguments import (
    WEIGHTS_HELP,
    Subparsers,
    add_command,
    add_data_arguments,
    add_device_argument,
    add_precision_argument,
    parse_count,
)
from .framework import import_framework


def add_train_parser(subparsers: Subparsers) -> None:
    """Add the arguments. Each but --cfg-options goes to `detr_plugins.train` under its name."""
    parser = add_command(subparsers, "train", run_train, "train a model, or fine-tune one")
    parser.add_argument(
        "config", nargs="?", help="a path or a built-in name; by default, the weights' config"
    )
    add_data_arguments(parser, required=False)
    parser.add_argument("--weights", help=f"fine-tune these: {WEIGHTS_HELP}")
    duration_group = parser.add_mutually_exclusive_group()
    duration_group.add_argument("--epochs", type=parse_count)
    duration_group.add_argument(
        "--minutes", type=float, help="a time budget, to which the schedule is fitted"
    )
    parser.add_argument("--size", type=parse_count, help="the images' long edge, in pixels")
    parser.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="for small objects: train on crops of N×N pixels, and validate in tiles; "
        "by default, as the weights were trained; 0 disables it",
    )
    parser.add_argument("--batch-size", type=parse_count)
    parser.add_argument("--lr", type=float, help="the base learning rate")
    add_precision_argument(parser)
    add_device_argument(parser)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--work-dir", help="by default, work_dirs/CONFIG")
    parser.add_argument(
        "--patience", type=parse_count, help="stop after this many validations without improvement"
    )
    parser.add_argument("--resume", action="store_true")
    parser.add_argument(
        "--logger",
        action="append",
        metavar="NAME",
        help="log to tensorboard or mlflow; repeat it for both",
    )
    parser.add_argument(
        "--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="as for mim train"
    )


def _parse_cfg_options(assignments: list[str]) -> dict:
    from mmengine import DictAction

    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"--cfg-options takes KEY=VALUE, not {assignment}.")
    namespace = Namespace()
    DictAction([], "options")(ArgumentParser(), namespace, assignments)
    return namespace.options


def run_train(options: Namespace) -> None:
    start_time = time.monotonic()  # The imports count against --minutes.
    import_framework()
    from ..training.api import train

    arguments = vars(options).copy()
    del arguments["handler"]
    overrides = _parse_cfg_options(arguments.pop("cfg_options"))
    train(**arguments, options=overrides, began=start_time)
