"""The `explain` command."""

from argparse import Namespace
from pathlib import Path

from ..errors import InputError
from .arguments import Subparsers, add_command, add_model_arguments, parse_count, parse_fraction
from .framework import import_framework


def add_explain_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "explain", run_explain, "plot a model's attention on an image")
    parser.add_argument("image", type=Path)
    add_model_arguments(parser, "a directory for the plots")
    parser.add_argument("--threshold", type=parse_fraction, help="as for predict")
    parser.add_argument(
        "--most", type=parse_count, default=6, help="the maximum number of detections to explain"
    )


def run_explain(options: Namespace) -> None:
    import_framework()
    from ..checkpoints.builder import load_detector
    from ..inference.explanation import explain
    from ..inference.explanation_plots import draw_explanation, list_plot_paths
    from ..outputs import OutputType, check_output

    for path in list_plot_paths(options.out, options.image.stem):
        check_output(path, OutputType.IMAGE, [options.image])
    detector = load_detector(options.config, options.weights, options.device)
    explanation = explain(detector, options.image, options.threshold, options.most)
    plot_paths = draw_explanation(explanation, options.out, options.image.stem)
    if not plot_paths:
        raise InputError(
            f"The model in {options.weights} has none of this package's attention or DePatch "
            "modules, so there is nothing to plot."
        )
    print("Wrote", *plot_paths)
