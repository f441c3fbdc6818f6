"""`detr_plugins.evaluate`: prediction and scoring in one call."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.reading import WeightsSource
from ..configuration.configs import ConfigSource
from ..data.splits import load_panoptic_split
from ..evaluation.error_analysis import ErrorAnalysis
from ..evaluation.report import write_report
from ..evaluation.scoring import load_ground_truth, restrict_to_classes
from ..files import Paths
from ..outputs import OutputType, check_output
from ..structures.holdout import exclude_training_images
from .dataset_inference import score_model
from .predictor import Predictor


def evaluate(
    weights: WeightsSource,
    data: Paths,
    *,
    config: ConfigSource | None = None,
    split: str = "test",
    strict: bool = False,
    report: str | os.PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    pixel_range: Sequence[float] | None = None,
    crowds_as_objects: bool = False,
    runtime: str | None = None,
    size: int | None = None,
    tile: int | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Return COCO's metrics, from 0 to 1, on the images of a split that the model did not train on.

    The metrics cover the model's classes, and `classes_the_model_lacks` lists the data's others.
    If the labels support them, a model with masks also gets the `mask_` metrics, such as `mask_AP`,
    and a panoptic model gets `PQ`. If some images are near-duplicates of training images,
    `near_duplicates` counts them, and `AP_without_near_duplicates` scores the others.

    Args:
        weights: As for `load_detector`, or an ONNX file that `export` wrote.
        data: A directory of labeled images, an annotation file, or a list of them to concatenate.
        config: As for `Predictor`.
        split: 'train', 'val' or 'test'. 'test' falls back to the validation split. 'train' also
            scores the images that the model trained on.
        strict: Follow COCO's protocol exactly: at most 100 detections, and no repair of boxes.
        report: The path of an HTML report to write. By default, none is written.
        device: As for `Predictor`.
        precision: As for `Predictor`.
        pixel_range: As for `Predictor`.
        crowds_as_objects: Ignore `iscrowd` in COCO files, so that each crowd is scored as an object.
        runtime: As for `Predictor`.
        size: As for `Predictor`.
        tile: As for `Predictor`. The tiles' detections are merged, and scored on the whole image.
        threads: As for `Predictor`.
    """
    if report is not None:
        check_output(Path(report), OutputType.HTML, [weights])
    predictor = Predictor(
        weights,
        config,
        device,
        threshold=0,
        precision=precision,
        pixel_range=pixel_range,
        runtime=runtime,
        size=size,
        tile=tile,
        threads=threads,
    )
    annotations = load_ground_truth(
        data,
        split,
        strict,
        crowds_as_objects=crowds_as_objects,
        trained_on=predictor.engine.metadata.get_training_image_hashes(),
    )
    excluded_count = 0
    if split != "train":
        training_hashes = predictor.engine.metadata.get_training_image_hashes(annotations)
        advice = "To score training images too, give --split train, or split='train'."
        annotations, excluded_count = exclude_training_images(annotations, training_hashes, advice)
    annotations.check_scorable()
    annotations, missing_classes = restrict_to_classes(annotations, predictor.classes)
    read_panoptic = partial(load_panoptic_split, data, split)
    evaluation = score_model(predictor, annotations, read_panoptic, strict)
    analysis = ErrorAnalysis(evaluation, predictor.pixel_range)
    tile_size = predictor.resolve_options().tile
    if report is not None:
        details = {"Model": os.fspath(weights), "Data": str(annotations.path)}
        if predictor.size:
            details["Image size"] = f"resized to a long side of {predictor.size} pixels"
        if tile_size:
            details["Tile size"] = f"{tile_size}×{tile_size} pixels"
        title = f"{Path(weights).name} on {annotations.path.name}"
        write_report(analysis, title, Path(report), details=details)
    return {
        **evaluation.metrics,
        "images": len(annotations.images),
        "training_images_left_out": excluded_count,
        "classes_the_model_lacks": missing_classes,
        "best_threshold": analysis.best_threshold,
        "best_nms": analysis.best_nms,
        "tile": tile_size,
        "size": predictor.size,
        "repairs": dict(annotations.repairs),
    }
