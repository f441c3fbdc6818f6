"""The `evaluate` command. With --predictions, it does not import torch."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from ..errors import format_count
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_inference_arguments,
    add_model_arguments,
    parse_count,
)
from .framework import import_framework

_WEIGHTS_ONLY_OPTIONS = (
    "config",
    "device",
    "precision",
    "runtime",
    "pixel_range",
    "size",
    "tile",
    "threads",
    "out",
)


def add_evaluate_parser(subparsers: Subparsers) -> None:
    summary = "score a model, or its predictions, with COCO's metrics"
    parser = add_command(subparsers, "evaluate", run_evaluate, summary)
    parser.set_defaults(exit_with_usage=parser.error)
    add_data_arguments(parser, "--annotations")
    parser.add_argument("--split", choices=["train", "val", "test"], default="test")
    output_help = "a directory for report.html; by default, evaluation"
    add_model_arguments(parser, output_help, required=False)
    add_inference_arguments(parser)
    parser.add_argument(
        "--size", type=parse_count, help="the long edge to resize to; by default, as in training"
    )
    parser.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="split large images into tiles of N×N pixels; by default, as in training; 0 disables it",
    )
    parser.add_argument(
        "--predictions",
        type=Path,
        help="instead of --weights: a file from predict, or in COCO's results format",
    )
    parser.add_argument(
        "--strict", action="store_true", help="100 detections for each image, and boxes as labeled"
    )
    parser.add_argument("--json", action="store_true")


def _check_options(options: Namespace) -> None:
    if bool(options.weights) == bool(options.predictions):
        options.exit_with_usage("evaluate takes either --weights or --predictions")
    for name in _WEIGHTS_ONLY_OPTIONS:
        if options.predictions and getattr(options, name) is not None:
            options.exit_with_usage(f"--{name.replace('_', '-')} has no effect with --predictions")


def _print_notes(metrics: dict) -> None:
    from ..evaluation.average_precision import COCO_MAX_DETECTIONS

    for repair, count in metrics["repairs"].items():
        print(f"note: {count} {repair}")
    if (max_detections := metrics["detection_cap"]) != COCO_MAX_DETECTIONS:
        print(
            f"note: images are crowded, so {max_detections} detections count; "
            f"--strict keeps {COCO_MAX_DETECTIONS}"
        )
    if tile := metrics.get("tile"):
        print(f"note: images were split into tiles of {tile}×{tile} pixels; --tile 0 disables it")
    if size := metrics.get("size"):
        print(f"note: the model's input had a long edge of {size} pixels")
    if score_threshold := metrics.get("cut_at"):
        print(
            f"note: these predictions were cut at a threshold of about {score_threshold:.2f}, "
            "so AP is understated. `detr-plugins evaluate --weights W --data DIR` applies none."
        )
    if excluded_count := metrics.get("training_images_left_out"):
        excluded_images = format_count(excluded_count, "training image")
        print(f"note: {excluded_images} left out, {metrics['images']} scored")
    if count := metrics.get("near_duplicates"):
        print(
            f"note: {count} of the images are near-duplicates of training images; "
            "`detr-plugins check-data` names a pair"
        )
    if missing_classes := metrics.get("classes_the_model_lacks"):
        print(f"note: not scored, as the model lacks them: {missing_classes}")


def _print_metrics(metrics: dict, as_json: bool) -> None:
    from ..data.discovery.file_report import escape_unprintable
    from ..evaluation.scoring import select_overall_metrics

    if as_json:
        print(json.dumps(metrics, indent=1))
        return
    ap_by_class = {f"  {name}": ap for name, ap in metrics["AP_by_class"].items()}
    for name, value in (select_overall_metrics(metrics) | ap_by_class).items():
        if value is not None:
            print(f"{value:.4f}  {escape_unprintable(name)}")
    _print_notes(metrics)


def _evaluate_weights(options: Namespace) -> None:
    import_framework()
    from mmengine.logging import MMLogger

    from ..evaluation.report import REPORT_FILE_NAME
    from ..inference.evaluate import evaluate

    report_path = (options.out or Path("evaluation")) / REPORT_FILE_NAME
    with redirect_stdout(sys.stderr):  # Log messages must not be mixed into the JSON.
        MMLogger.get_instance("evaluate")
        metrics = evaluate(
            options.weights,
            options.data,
            report=report_path,
            config=options.config,
            device=options.device,
            split=options.split,
            strict=options.strict,
            precision=options.precision,
            runtime=options.runtime,
            size=options.size,
            tile=options.tile,
            threads=options.threads,
            pixel_range=options.pixel_range,
            crowds_as_objects=options.crowds_as_objects,
        )
    _print_metrics(metrics, options.json)
    print(f"The report is in {report_path}", file=sys.stderr)


def _evaluate_predictions(options: Namespace) -> None:
    from ..evaluation.predictions_file import infer_score_threshold, read_predictions
    from ..evaluation.scoring import evaluate_detections, load_ground_truth

    ground_truth = load_ground_truth(
        options.data,
        options.split,
        options.strict,
        needs_images=False,
        crowds_as_objects=options.crowds_as_objects,
    )
    ground_truth.check_scorable()
    detections = read_predictions(options.predictions, ground_truth)
    metrics = {
        **evaluate_detections(ground_truth, detections, options.strict).metrics,
        "repairs": dict(ground_truth.repairs),
        "cut_at": infer_score_threshold(detections),
    }
    _print_metrics(metrics, options.json)


def run_evaluate(options: Namespace) -> None:
    _check_options(options)
    if options.weights:
        _evaluate_weights(options)
    else:
        _evaluate_predictions(options)
