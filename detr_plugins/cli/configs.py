"""The `models` and `new-config` commands, which list and extend the built-in configs."""

import shlex
from argparse import Namespace
from pathlib import Path

from .arguments import Subparsers, add_command
from .framework import import_framework


def add_models_parser(subparsers: Subparsers) -> None:
    summary = "list the built-in configs, with their published metrics and weights"
    add_command(subparsers, "models", run_models, summary)


def run_models(options: Namespace) -> None:
    import_framework()
    from ..families.zoo import load_zoo

    for model in load_zoo().values():
        metrics = ", ".join(f"{name} {value}" for name, value in model.scores.items())
        if model.sources:
            weights = model.sources[0]
        elif model.download_page:
            weights = f"download from {model.download_page}"
        else:
            weights = "none published"
        print(f"{model.name:37} {metrics:27} {weights}")
    print("The metrics are their authors', on COCO. `--weights coco` fetches those with a link.")


def add_new_config_parser(subparsers: Subparsers) -> None:
    summary = "write a short config that inherits a built-in one"
    parser = add_command(subparsers, "new-config", run_new_config, summary)
    parser.add_argument("name", help="the name of a built-in config")
    parser.add_argument("file", type=Path)


def run_new_config(options: Namespace) -> None:
    import_framework()
    from ..configuration.configs import write_child_config

    write_child_config(options.name, options.file)
    command = f"mim train mmdet {shlex.quote(str(options.file))}"
    print(f"Wrote {options.file}. Edit it, then run: {command}")
