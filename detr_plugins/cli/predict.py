"""The `predict` command. With an exported file, it imports neither torch nor MMDetection."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError, format_count
from ..files import is_onnx
from .arguments import (
    Subparsers,
    add_command,
    add_inference_arguments,
    add_model_arguments,
    parse_count,
    parse_fraction,
)
from .framework import import_framework

if TYPE_CHECKING:
    from ..inference.predictor import Predictor


def add_predict_parser(subparsers: Subparsers) -> None:
    summary = "detect objects in images, directories and videos"
    parser = add_command(subparsers, "predict", run_predict, summary)
    parser.add_argument("inputs", type=Path, nargs="+")
    add_model_arguments(parser, "a directory for the images and predictions.json, or for --labels")
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        help="the minimum score; by default, the one that training stored, or else 0.3",
    )
    parser.add_argument(
        "--nms",
        type=parse_fraction,
        metavar="IOU",
        help="the IoU threshold of NMS; 1 disables it; by default, the one that training stored",
    )
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="keep only these classes")
    parser.add_argument(
        "--size",
        type=parse_count,
        help="the long edge to resize to, in pixels; rounded as in training",
    )
    parser.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="split large images into tiles of N×N pixels; by default, as in training; 0 disables it",
    )
    parser.add_argument(
        "--labels",
        choices=["coco", "yolo", "labelme"],
        help="make --out a data set in this format, to correct and then train on",
    )
    parser.add_argument(
        "--select",
        type=parse_count,
        metavar="N",
        help="with --labels, keep the N most uncertain images or frames, without near-duplicates",
    )
    parser.add_argument(
        "--frame-stride",
        type=parse_count,
        default=1,
        metavar="N",
        help="take every Nth frame of each video, animation and TIFF stack",
    )
    add_inference_arguments(parser)
    parser.add_argument("--batch-size", type=parse_count)
    parser.add_argument("--no-pictures", action="store_true", help="write only predictions.json")


def _check_label_options(options: Namespace) -> None:
    if options.select and not options.labels:
        raise InputError("--select chooses images to label, so it needs --labels, such as labelme.")
    if options.no_pictures and options.labels:
        raise InputError("--labels writes a data set with its images. Omit --no-pictures.")


def _check_frame_stride(frame_stride: int, paths: Iterable[Path]) -> None:
    from ..inference.frames import has_frames

    if frame_stride > 1 and not any(map(has_frames, paths)):
        raise InputError(
            f"--frame-stride {frame_stride} applies to videos, animations and TIFF stacks, and "
            "every input is a single image. Omit it."
        )


def _load_predictor(options: Namespace) -> "Predictor":
    from ..inference.predictor import Predictor

    predictor = Predictor(
        options.weights,
        config=options.config,
        device=options.device,
        threshold=options.threshold,
        nms=options.nms,
        classes=options.classes,
        size=options.size,
        tile=options.tile,
        precision=options.precision,
        runtime=options.runtime,
        threads=options.threads,
        batch_size=options.batch_size,
        pixel_range=options.pixel_range,
    )
    if predictor.size != options.size:
        multiple = predictor.engine.metadata.pad_to_multiple
        print(f"The size is rounded to {predictor.size}, a multiple of {multiple}.")
    return predictor


def _describe_detections(predictor: "Predictor") -> str:
    """Return the subject of a sentence, which names the thresholds and the tile size."""
    from ..structures.detections import NMS_DISABLED

    options = predictor.resolve_options()
    clauses = [f"Detections from a score of {options.threshold:.3g}"]
    if options.tile:
        clauses.append(f"in tiles of {options.tile} pixels")
    if options.nms < NMS_DISABLED:
        clauses.append(f"after NMS with an IoU threshold of {options.nms:g}")
    return ", ".join(clauses) + ("," if len(clauses) > 1 else "")


def run_predict(options: Namespace) -> int:
    _check_label_options(options)
    if not is_onnx(options.weights):
        import_framework()
    from rich.progress import Progress

    from ..inference.discovery import describe_skipped
    from ..inference.file_inference import discover_input_files, plan_inputs, predict_files

    inputs: list
    write_outputs: Callable[..., list[InputError]]
    files = discover_input_files(options.inputs)
    _check_frame_stride(options.frame_stride, files.names)
    if options.labels:
        # This import loads the label formats, which the other branch does not need.
        from ..inference.auto_labeling import check_directory_is_empty, write_auto_labels

        check_directory_is_empty(options.out)
        inputs = list(files.names)
        write_outputs = partial(
            write_auto_labels, format=options.labels, select_count=options.select
        )
    else:
        inputs = plan_inputs(files, options.out)
        write_outputs = partial(predict_files, save_images=not options.no_pictures)

    predictor = _load_predictor(options)
    with Progress() as progress:
        task_id = progress.add_task("Detecting", total=len(inputs))
        advance_progress = partial(progress.advance, task_id)
        failures = write_outputs(
            predictor,
            inputs,
            options.out,
            on_progress=advance_progress,
            frame_stride=options.frame_stride,
        )

    for failure in failures:
        print(failure, file=sys.stderr)
    if files.skipped:
        print(describe_skipped(files.skipped))
    read_count = len(files.names) - len(failures)
    print(f"Read {read_count} of {format_count(len(files.names), 'input')}.", end=" ")
    print(f"{_describe_detections(predictor)} are in {options.out}")
    if options.labels and read_count:
        print(
            "Correct them in a labeling tool, and pass that directory to train as another --data."
        )
    return 1 if failures else 0
