"""Drawing an image's ground truth beside its detections, colored by the outcome of matching."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image

from ..image.decode import read_image
from ..structures.polygons import LabeledMasks, iterate_mask_crops, pair_labels_with_masks
from ..visualization.drawing import (
    Color,
    add_legend,
    draw_boxes,
    format_captions,
    make_contact_sheet,
)
from .error_analysis import ErrorAnalysis, find_image_errors
from .scoring import ImageEvaluation

_IMAGE_LONG_EDGE = 480


class _Outcome(NamedTuple):
    name: str
    caption_prefix: str
    color: Color


# Okabe and Ito's palette, whose colors stay distinct with a color vision deficiency.
_TRUE_POSITIVE = _Outcome("true positive", "", (86, 180, 233))
_FALSE_NEGATIVE = _Outcome("false negative (FN)", "FN ", (240, 228, 66))
_FALSE_POSITIVE = _Outcome("false positive (FP)", "FP ", (213, 94, 0))
_IGNORED = _Outcome("ignored, as in a crowd", "", (255, 255, 255))
LEGEND = {
    outcome.name: outcome.color
    for outcome in (_TRUE_POSITIVE, _FALSE_NEGATIVE, _FALSE_POSITIVE, _IGNORED)
}


def _assign_outcomes(*groups: tuple[_Outcome, Iterable[int]]) -> dict[int, _Outcome]:
    """Map each index to the outcome of its first group, in the order of `groups`."""
    outcomes: dict[int, _Outcome] = {}
    for outcome, indices in groups:
        for index in indices:
            outcomes.setdefault(int(index), outcome)
    return outcomes


def _draw_panel(
    rgb: np.ndarray,
    outcomes: Mapping[int, _Outcome],
    xyxy_boxes: np.ndarray,
    captions: Sequence[str],
    masks: Sequence | None,
    segments: LabeledMasks | None,
) -> PIL.Image.Image:
    """Draw the instances in `outcomes`. Panoptic `segments` replace `masks`, in their class colors."""
    indices = list(outcomes)
    colors = [outcome.color for outcome in outcomes.values()]
    texts = [outcome.caption_prefix + captions[index] for index, outcome in outcomes.items()]
    visible_masks = [masks[index] for index in indices] if masks else None
    labeled_masks = segments or pair_labels_with_masks(np.arange(len(indices)), visible_masks)
    mask_crops = (
        (label if segments else colors[label], mask_crop)
        for label, mask_crop in iterate_mask_crops(labeled_masks, (rgb.shape[0], rgb.shape[1]))
    )
    return draw_boxes(rgb, xyxy_boxes[indices], colors, texts, _IMAGE_LONG_EDGE, mask_crops)


def draw_comparison(
    analysis: ErrorAnalysis, image: ImageEvaluation, threshold: float
) -> PIL.Image.Image:
    """Draw the ground truth on the left, and the detections from `threshold` up on the right.

    Boxes have the colors of `LEGEND`. Errors are on top, and their captions are placed first.
    """
    rgb = read_image(str(image.path), analysis.pixel_range)[..., ::-1]
    class_names = np.array(analysis.classes, object)
    errors = find_image_errors(image, threshold)

    ground_truth = image.ground_truth
    object_outcomes = _assign_outcomes(
        (_FALSE_NEGATIVE, errors.false_negatives),
        (_TRUE_POSITIVE, np.flatnonzero(~(ground_truth.crowd | ground_truth.ignored))),
        (_IGNORED, range(len(ground_truth.labels))),
    )
    left_panel = _draw_panel(
        rgb,
        object_outcomes,
        ground_truth.xyxy_boxes,
        list(class_names[ground_truth.labels]),
        ground_truth.masks,
        image.true_segments,
    )

    detections = image.detections
    detection_outcomes = _assign_outcomes(
        (_FALSE_POSITIVE, errors.false_positives),
        (_TRUE_POSITIVE, errors.true_positives),
        (_IGNORED, np.flatnonzero(detections.scores >= threshold)),
    )
    right_panel = _draw_panel(
        rgb,
        detection_outcomes,
        detections.boxes,
        format_captions(class_names[detections.labels.astype(int)], detections.scores),
        detections.masks,
        image.segments,
    )
    return make_contact_sheet([left_panel, right_panel], column_count=2)


def draw_examples(analysis: ErrorAnalysis, image_count: int, threshold: float) -> PIL.Image.Image:
    """Draw the comparisons of the first `image_count` images, below the legend."""
    images = analysis.images[:image_count]
    comparisons = [draw_comparison(analysis, image, threshold) for image in images]
    return add_legend(make_contact_sheet(comparisons, column_count=2), LEGEND)
