"""The content of report.html. Its markup is in visualization/templates/report.html."""

import io
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import format_count
from ..visualization.pages import EmbeddedImage, write_page
from ..visualization.plots import plot_curves
from .comparison import LEGEND, draw_comparison
from .error_analysis import BACKGROUND, ErrorAnalysis, ImageErrors
from .scoring import ImageEvaluation, select_overall_metrics

REPORT_FILE_NAME = "report.html"
_MAX_CONFUSION_CLASSES = 20
_MAX_CURVE_POINTS = 400
_WORST_IMAGE_COUNT = 6

type Curves = Mapping[str, Mapping[str, Any]]  # panel -> line -> points


class _ClassRow(NamedTuple):
    name: str
    object_count: int
    ap: float | None
    precision: float | None
    recall: float | None
    mask_ap: float | None


class _ConfusionMatrix(NamedTuple):
    names: list[str]
    counts: list[list[int]]  # By true and predicted class. The last row and column are background.


def _group_metrics(analysis: ErrorAnalysis) -> list[dict[str, float | None]]:
    """Return the box, mask and panoptic metrics, without the groups that are empty."""
    metrics = select_overall_metrics(analysis.metrics)
    groups = (
        {name: value for name, value in metrics.items() if name.startswith(prefixes)}
        for prefixes in ("AP", "mask_", ("PQ", "SQ", "RQ"))
    )
    return list(filter(None, groups))


def _describe_threshold(analysis: ErrorAnalysis) -> str:
    image_count = format_count(len(analysis.images), "image")
    if duplicate_count := analysis.metrics.get("near_duplicates"):
        image_count += (
            f", with {format_count(duplicate_count, 'near-duplicate')} of training images"
        )
    text = f"{image_count}. The results below use a score threshold of {analysis.threshold:.3f}"
    if analysis.best_nms:
        text += f" and NMS at an IoU of {analysis.best_nms}"
    if analysis.best_threshold is not None:
        text += ", which gives the best F1 on these images"
    return f"{text}."


def _render_plots(analysis: ErrorAnalysis, curves: Curves) -> list[EmbeddedImage]:
    curve = analysis.precision_recall_curve
    stride = len(curve.scores) // _MAX_CURVE_POINTS + 1
    scores, precision, recall = (column[::stride] for column in curve)
    lines = {"precision": np.stack([scores, precision], 1), "recall": np.stack([scores, recall], 1)}
    charts = [(curves, "epoch", "The whole run.")] if curves else []
    charts.append(({"all classes, at an IoU of 0.5": lines}, "threshold", "Precision and recall."))
    plots = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "plot.png")
        for panels, x_label, caption in charts:
            plot_curves(panels, path, x_label)
            plots.append(EmbeddedImage(path.read_bytes(), "image/png", caption))
    return plots


def _compute_class_rows(analysis: ErrorAnalysis) -> list[_ClassRow]:
    object_counts: Counter[int] = Counter()
    detection_counts: Counter[int] = Counter()
    for (true_label, predicted_label), count in analysis.confusion_counts.items():
        object_counts[true_label] += count
        detection_counts[predicted_label] += count
    mask_aps = analysis.metrics.get("mask_AP_by_class", {})
    rows = []
    for label, (name, ap) in enumerate(analysis.metrics["AP_by_class"].items()):
        true_positives = analysis.confusion_counts[label, label]
        precision = true_positives / detection_counts[label] if detection_counts[label] else None
        recall = true_positives / object_counts[label] if object_counts[label] else None
        rows.append(
            _ClassRow(name, object_counts[label], ap, precision, recall, mask_aps.get(name))
        )
    return rows


def _compute_confusion_matrix(analysis: ErrorAnalysis) -> _ConfusionMatrix:
    """Return the matrix of the `_MAX_CONFUSION_CLASSES` classes with the most errors."""
    error_counts: Counter[int] = Counter(dict.fromkeys(range(len(analysis.classes)), 0))
    for pair, count in analysis.confusion_counts.items():
        if pair[0] != pair[1]:
            error_counts.update({label: count for label in pair if label != BACKGROUND})
    labels = sorted(label for label, _ in error_counts.most_common(_MAX_CONFUSION_CLASSES))
    axis = [*labels, BACKGROUND]
    counts = [[analysis.confusion_counts[row, column] for column in axis] for row in axis]
    return _ConfusionMatrix([analysis.classes[label] for label in labels], counts)


def _count_false_negatives(image: ImageEvaluation, errors: ImageErrors) -> float:
    return len(errors.false_negatives)


def _sum_false_positive_scores(image: ImageEvaluation, errors: ImageErrors) -> float:
    return image.detections.scores[errors.false_positives].sum()


def _render_worst_images(
    analysis: ErrorAnalysis, compute_error: Callable[[ImageEvaluation, ImageErrors], float]
) -> list[EmbeddedImage]:
    candidates = [
        (image, errors)
        for image, errors in zip(analysis.images, analysis.image_errors, strict=True)
        if image.path and compute_error(image, errors)
    ]
    candidates.sort(key=lambda pair: -compute_error(*pair))
    rendered = []
    for image, errors in candidates[:_WORST_IMAGE_COUNT]:
        comparison = draw_comparison(analysis, image, analysis.threshold)
        content = io.BytesIO()
        comparison.save(content, "JPEG", quality=85)
        false_negatives = format_count(len(errors.false_negatives), "false negative")
        false_positives = format_count(len(errors.false_positives), "false positive")
        caption = f"{Path(str(image.path)).name}: {false_negatives}, {false_positives}."
        rendered.append(EmbeddedImage(content.getvalue(), "image/jpeg", caption))
    return rendered


def write_report(
    analysis: ErrorAnalysis,
    title: str,
    path: Path,
    curves: Curves | None = None,
    details: Mapping[str, str] | None = None,
) -> None:
    """Write a self-contained HTML page.

    Args:
        curves: A training run's history, by epoch.
        details: What was evaluated, such as the model and the data, by name.
    """
    write_page(
        path,
        "report.html",
        title,
        details=details or {},
        legend=LEGEND,
        metric_groups=_group_metrics(analysis),
        threshold_description=_describe_threshold(analysis),
        plots=_render_plots(analysis, curves or {}),
        class_rows=_compute_class_rows(analysis),
        has_mask_ap="mask_AP_by_class" in analysis.metrics,
        matrix=_compute_confusion_matrix(analysis),
        false_negative_images=_render_worst_images(analysis, _count_false_negatives),
        false_positive_images=_render_worst_images(analysis, _sum_false_positive_scores),
    )
