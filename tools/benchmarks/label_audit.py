"""Compare the audit's ranking with cleanlab's on labels with injected errors, or time it."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from detr_plugins.data.concat import concat_annotations
from detr_plugins.evaluation.label_errors import rank_label_errors
from detr_plugins.evaluation.scoring import load_ground_truth
from detr_plugins.inference.dataset_inference import predict_dataset
from detr_plugins.inference.predictor import Predictor
from detr_plugins.structures.annotations import Annotations
from detr_plugins.structures.detections import ImageDetections

from .cleanlab_ranking import score_cleanlab
from .label_noise import (
    ERROR_KINDS,
    InjectedError,
    compute_box_ap,
    compute_image_ap,
    inject_label_errors,
    make_synthetic_dataset,
    to_ranked_boxes,
)

_MIN_SCORE = 0.05  # The default of `detr_plugins.audit`.


def score_audit(
    annotations: Annotations, detections: Sequence[ImageDetections], errors: Sequence[InjectedError]
) -> Iterator[tuple[str, float]]:
    """Yield the name and the average precision of each metric."""
    is_training_image = np.zeros(len(annotations.images), bool)
    findings = rank_label_errors(annotations, detections, is_training_image, min_score=0)
    # An image's score is that of its worst finding. Real unlabeled objects count as false positives
    # here, so "images" omits missing objects, as cleanlab's best setting does on BCCD.
    for metric, omitted_kind in (("images", "missing"), ("images, by every kind", None)):
        image_scores = np.zeros(len(annotations.images))
        for finding in reversed(findings):
            if finding.kind != omitted_kind:
                image_scores[finding.image_index] = finding.score
        yield metric, compute_image_ap(image_scores, errors)
    findings = [finding for finding in findings if finding.score >= _MIN_SCORE]
    yield "boxes", compute_box_ap(to_ranked_boxes(findings, annotations), errors)
    for kind in ERROR_KINDS:
        kind_findings = [finding for finding in findings if finding.kind == kind]
        kind_errors = [error for error in errors if error.kind == kind]
        yield kind, compute_box_ap(to_ranked_boxes(kind_findings, annotations), kind_errors)


def print_comparison(
    annotations: Annotations,
    detections: Sequence[ImageDetections],
    seeds: Iterable[int],
    rate: float,
) -> None:
    """Print a Markdown table. In each row, cleanlab has its best setting on these very seeds."""
    audit_aps = defaultdict(list)
    cleanlab_aps: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    error_fractions = []
    for seed in seeds:
        corrupted, errors = inject_label_errors(annotations, seed, rate=rate)
        error_fractions.append(len({error.image_index for error in errors}) / len(detections))
        for metric, ap in score_audit(corrupted, detections, errors):
            audit_aps[metric].append(ap)
        for metric, setting, ap in score_cleanlab(corrupted, detections, errors):
            cleanlab_aps[metric][setting].append(ap)
    print(f"{np.mean(error_fractions):.0%} of {len(detections)} images have an injected error.")
    print("| Metric | audit | cleanlab | Seeds where audit is ahead | cleanlab's setting |")
    print("|---|---|---|---|---|")
    for metric, aps in audit_aps.items():
        cells = [metric, f"{np.mean(aps):.3f}", "", "", ""]
        if settings := cleanlab_aps[metric]:
            setting, best_aps = max(settings.items(), key=lambda item: np.mean(item[1]))
            ahead_count = np.greater(aps, best_aps).sum()
            cells[2:] = f"{np.mean(best_aps):.3f}", f"{ahead_count} of {len(aps)}", setting
        print(f"| {' | '.join(cells)} |")


def run_accuracy(options: argparse.Namespace) -> None:
    splits = [load_ground_truth(options.data, split, strict=False) for split in options.splits]
    annotations = concat_annotations(splits)
    detections = list(predict_dataset(Predictor(options.weights, threshold=0), annotations))
    print_comparison(annotations, detections, options.seeds, options.rate)


def run_speed(options: argparse.Namespace) -> None:
    for image_count in options.images:
        annotations, detections = make_synthetic_dataset(image_count, seed=0)
        corrupted, _ = inject_label_errors(annotations, seed=0, rate=0.002)
        start_time = time.process_time()
        rank_label_errors(corrupted, detections, np.zeros(image_count, bool), _MIN_SCORE)
        print(f"{image_count} images: {time.process_time() - start_time:.2f} CPU seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    accuracy_parser = subparsers.add_parser("accuracy", help="needs cleanlab")
    accuracy_parser.set_defaults(handler=run_accuracy)
    accuracy_parser.add_argument("--weights", required=True)
    accuracy_parser.add_argument("--data", type=Path, required=True)
    accuracy_parser.add_argument("--splits", nargs="+", default=["val", "test"])
    accuracy_parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    accuracy_parser.add_argument("--rate", type=float, default=0.05, help="of each kind of error")
    speed_parser = subparsers.add_parser("speed")
    speed_parser.set_defaults(handler=run_speed)
    speed_parser.add_argument("--images", type=int, nargs="+", default=[100, 10_000, 100_000])
    options = parser.parse_args()
    options.handler(options)


if __name__ == "__main__":
    main()
