"""The `submission` command."""

from argparse import Namespace
from pathlib import Path

from .arguments import Subparsers, add_command, add_model_arguments
from .framework import import_framework


def add_submission_parser(subparsers: Subparsers) -> None:
    summary = "write a COCO test-dev submission"
    parser = add_command(subparsers, "submission", run_submission, summary)
    parser.add_argument(
        "--image-info", type=Path, required=True, help="image_info_test-dev2017.json"
    )
    parser.add_argument("--images", type=Path, required=True, help="the test2017 directory")
    add_model_arguments(parser, "the .zip file")


def run_submission(options: Namespace) -> None:
    import_framework()
    from rich.progress import track

    from ..data.splits import load_coco_file
    from ..inference.dataset_inference import build_coco_results, predict_dataset, write_submission
    from ..inference.predictor import Predictor
    from ..outputs import OutputType, check_output

    check_output(options.out, OutputType.SUBMISSION)
    annotations = load_coco_file(options.image_info, options.images)
    predictor = Predictor(
        options.weights, config=options.config, device=options.device, threshold=0, precision="fp32"
    )
    detections = predict_dataset(predictor, annotations)
    tracked_detections = track(detections, "Detecting", total=len(annotations.images))
    write_submission(build_coco_results(annotations, tracked_detections), options.out)
    print(f"Wrote {options.out}")
