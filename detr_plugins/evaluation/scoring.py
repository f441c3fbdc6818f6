"""The one code path to AP: load the ground truth, evaluate each image, and summarize."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..data.run_data import flag_against_training_split
from ..data.scan import LazyLabels
from ..data.splits import DataFolder, Split
from ..data.summary import read_scoring_annotations
from ..errors import InputError
from ..files import Paths
from ..structures.annotations import Annotations, GroundTruth
from ..structures.detections import ImageDetections
from ..structures.polygons import LabeledMasks, encode_segment_masks
from ..structures.rle import PanopticSegment
from .average_precision import APEvaluator, Matches, match_image


@dataclass
class ImageEvaluation:
    """One image's matches, with what the report needs to draw it.

    Only the detections that may be drawn keep their masks, so that a whole data set fits in memory.
    """

    path: str | None
    ground_truth: GroundTruth
    detections: ImageDetections
    box_matches: Matches
    mask_matches: Matches | None  # None unless labels and detections both have instance masks.
    # A panoptic image is drawn with these instead of its instance masks.
    true_segments: LabeledMasks | None = None
    segments: LabeledMasks | None = None


class DatasetEvaluation(NamedTuple):
    images: Sequence[ImageEvaluation]
    metrics: dict[str, Any]  # From 0 to 1, or None for a metric that has no ground-truth object.
    box_evaluator: APEvaluator


def load_ground_truth(
    data: Paths,
    split: str,
    strict: bool,
    needs_images: bool = True,
    crowds_as_objects: bool = False,
    trained_on: Collection[str] = (),
) -> Annotations:
    """Return the thing annotations of `split`, with masks if it has them.

    Images that are near-duplicates of the data's training images are flagged.

    Args:
        needs_images: If False, a COCO file is read even if its images are missing.
        trained_on: As for `SplitList.load`.
    """
    directory = DataFolder(data, crowds_as_objects=crowds_as_objects)
    sources = directory.source(split)
    path = sources[0].labels.path
    is_whole_coco_file = len(sources) == 1 and not sources[0].subset and path.suffix == ".json"
    if is_whole_coco_file and not needs_images:
        labels = LazyLabels(path, partial(read_scoring_annotations, path))
        labels = labels.clear_crowd_flags() if crowds_as_objects else labels
        sources[0] = Split(labels, sources[0].name)
    annotations = sources.load_with_any_masks(repair=not strict, trained_on=trained_on)
    return flag_against_training_split(annotations, sources, directory, trained_on)


def restrict_to_classes(
    annotations: Annotations, model_classes: Collection[str]
) -> tuple[Annotations, list[str]]:
    """Drop the classes that a model lacks, as its training did, and also return their names."""
    missing_classes = annotations.find_unknown_classes(model_classes)
    kept_classes = [name for name in annotations.classes if name not in missing_classes]
    restricted = annotations.remap_classes(kept_classes, missing_classes)
    if missing_classes and not len(restricted.labels):
        raise InputError(f"The model lacks every class that has objects: {missing_classes[:10]}.")
    return restricted, missing_classes


def _keep_top_masks(detections: ImageDetections, count: int) -> ImageDetections:
    """Replace the masks with None, except those of the `count` highest scores."""
    if detections.masks is None:
        return detections
    top_indices = set(np.argsort(-detections.scores, kind="stable")[:count].tolist())
    masks = [mask if index in top_indices else None for index, mask in enumerate(detections.masks)]
    return detections._replace(masks=masks)


def evaluate_image(
    ground_truth: GroundTruth, detections: ImageDetections, path: str | None = None
) -> ImageEvaluation:
    """Match the boxes, and the masks if both sides have them. `path` is the image file to draw."""
    has_instance_masks = ground_truth.masks is not None and not any(
        isinstance(mask, PanopticSegment) for mask in ground_truth.masks
    )
    mask_matches = None
    if has_instance_masks and detections.masks is not None:
        mask_matches = match_image(ground_truth, detections, use_masks=True)
    segments = None if detections.segments is None else encode_segment_masks(detections.segments)
    detections = _keep_top_masks(detections, 2 * len(ground_truth.labels) + 10)
    detections = detections._replace(segments=None)
    box_matches = match_image(ground_truth, detections)
    return ImageEvaluation(
        path, ground_truth, detections, box_matches, mask_matches, segments=segments
    )


def _compute_near_duplicate_metrics(
    images: Sequence[ImageEvaluation], classes: Sequence[str], strict: bool
) -> dict[str, Any]:
    """Return the number of near-duplicates of training images, if any, and AP on the others."""
    distinct_images = [image for image in images if not image.ground_truth.is_near_duplicate]
    if len(distinct_images) == len(images):
        return {}
    metrics: dict[str, Any] = {"AP": None}
    if distinct_images:
        metrics = summarize_evaluations(distinct_images, classes, strict).metrics
    return {
        **{
            f"{name}_without_near_duplicates": metrics[name]
            for name in ("AP", "mask_AP")
            if name in metrics
        },
        "near_duplicates": len(images) - len(distinct_images),
    }


def summarize_evaluations(
    images: Sequence[ImageEvaluation], classes: Sequence[str], strict: bool
) -> DatasetEvaluation:
    """Compute box AP, and mask AP if every image has mask matches.

    If any image is a near-duplicate of a training image, the metrics also have the number of such
    images as `near_duplicates`, and each AP on the other images as `AP_without_near_duplicates`.
    """
    box_evaluator = APEvaluator([image.box_matches for image in images], classes, strict)
    metrics = box_evaluator.compute_metrics()
    mask_matches = [image.mask_matches for image in images if image.mask_matches is not None]
    if len(mask_matches) == len(images):
        mask_metrics = APEvaluator(mask_matches, classes, strict).compute_metrics()
        metrics |= {
            f"mask_{name}": value for name, value in mask_metrics.items() if name.startswith("AP")
        }
    metrics |= _compute_near_duplicate_metrics(images, classes, strict)
    return DatasetEvaluation(images, metrics, box_evaluator)


def evaluate_detections(
    annotations: Annotations, detections: Iterable[ImageDetections], strict: bool
) -> DatasetEvaluation:
    """Evaluate `detections`, which has one entry for each image of `annotations`."""
    images = []
    for index, image_detections in enumerate(detections):
        ground_truth = annotations.get_ground_truth(index)
        images.append(
            evaluate_image(ground_truth, image_detections, annotations.images[index].path)
        )
    return summarize_evaluations(images, annotations.classes, strict)


def select_overall_metrics(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the box, mask and panoptic metrics, without the per-class values."""
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith(("AP", "mask_AP", "PQ", "SQ", "RQ")) and not name.endswith("by_class")
    }
