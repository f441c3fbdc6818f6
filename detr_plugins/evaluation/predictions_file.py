"""Reads the output of `predict`, and reads and writes COCO's results format."""

import json
import math
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as mask_utils

from ..data.formats.coco_records import as_id, as_xywh_box, create_record_error
from ..errors import RECORD_ERRORS, InputError, format_count
from ..image.exif import invert_orientation, orient_size, orient_xywh_boxes
from ..outputs import COCO_RESULTS_MARKER, OutputType, write_text
from ..structures.annotations import Annotations, GroundTruth, ImageRecord
from ..structures.class_names import as_class_name, match_class_indices
from ..structures.detections import ImageDetections
from ..structures.rle import as_json_rle, check_rle, encode_mask, orient_mask
from ..text_files import disable_gc, read_json

type _PathParts = tuple[str, ...]


def _split_path(file_name: str) -> _PathParts:
    return tuple(unicodedata.normalize("NFC", file_name).replace("\\", "/").split("/"))


class _ImageNameIndex:
    """Finds an annotated image by the longest common path suffix, so leading directories may differ."""

    def __init__(self, annotations: Annotations) -> None:
        self._paths = [_split_path(image.file_name) for image in annotations.images]
        self._copy_names = {_split_path(image.file_name)[-1] for image in annotations.copies}
        self._matched_paths: dict[int, _PathParts] = {}  # By image index.
        self._indices_by_suffix: dict[_PathParts, list[int]] = defaultdict(list)
        for index, path in enumerate(self._paths):
            for start in range(len(path)):
                self._indices_by_suffix[path[start:]].append(index)

    def find_image(self, file_name: str) -> int | None:
        """Return the index of the image, or None if it was excluded as a copy of another."""
        path = _split_path(file_name)
        suffixes = (path[start:] for start in range(len(path)))
        suffix = next(filter(self._indices_by_suffix.__contains__, suffixes), None)
        if suffix is None and path[-1] in self._copy_names:
            return None
        if suffix is None:
            raise ValueError(f"the annotations have no image called {file_name}")
        candidates = self._indices_by_suffix[suffix]
        candidates = [index for index in candidates if self._paths[index] == suffix] or candidates
        if len(candidates) > 1:
            raise ValueError(f"{file_name} could be any of {len(candidates)} annotated images")
        (index,) = candidates
        first_path = self._matched_paths.setdefault(index, path)
        if first_path != path:
            raise ValueError(
                f"{file_name} and {'/'.join(first_path)} could both be the annotated "
                f"{'/'.join(self._paths[index])}, so the file is ambiguous. "
                "Predict on that split's images alone"
            )
        return index


def _read_box_and_mask(
    record: dict, image: ImageRecord, with_mask: bool
) -> tuple[Sequence[float], dict | None]:
    """Return the xywh box and the RLE mask, with the image's EXIF orientation applied.

    A COCO result is in the orientation of the label file, and may have a mask without a box.
    """
    orientation = image.applied_orientation if "image_id" in record else 1
    rle = None
    if with_mask and image.size:
        size = orient_size(image.size, invert_orientation(orientation))
        rle = encode_mask(record["segmentation"], size)
        if tuple(rle["size"]) != tuple(size):
            raise ValueError(f"its mask has the size {rle['size']}, and its image {list(size)}")
        check_rle(rle)
    box = as_xywh_box(record["bbox"]) if rle is None or "bbox" in record else mask_utils.toBbox(rle)
    if orientation == 1:
        return box, rle
    assert image.size is not None
    oriented_box = orient_xywh_boxes(np.array([box]), orientation, image.size)[0]
    return oriented_box, rle and orient_mask(rle, orientation, image.size)


def _collect_class_names(records: list) -> set[str]:
    """Return the valid labels of `records`. `read_predictions` reports an invalid one."""
    labels = (record.get("label") for record in records if isinstance(record, dict))
    distinct_labels = {label for label in labels if isinstance(label, (str, int))}
    return {as_class_name(label) for label in distinct_labels if str(label).strip()}


def _to_detections(rows: list[tuple], masks: list | None) -> ImageDetections:
    table = np.array(rows, float).reshape(-1, 6)  # x, y, width, height, label, score
    return ImageDetections.from_xywh(table[:, :4], table[:, 4].astype(int), table[:, 5], masks)


@disable_gc()
def read_predictions(path: Path, annotations: Annotations) -> list[ImageDetections]:
    """Return each annotated image's detections, without the classes that `annotations` lacks."""
    records = read_json(path)
    if not isinstance(records, list):
        raise InputError(f"{path} is not a list of predictions.")
    # Labels describe the first frame of a file that has several.
    records = [
        record for record in records if not (isinstance(record, dict) and record.get("frame"))
    ]
    name_index = _ImageNameIndex(annotations)
    index_by_id: dict[int | str, int | None] = {image.id: None for image in annotations.copies}
    index_by_id |= {image.id: index for index, image in enumerate(annotations.images)}
    label_by_name = match_class_indices(_collect_class_names(records), annotations.classes)
    rows_by_image: list[list[tuple]] = [[] for _ in annotations.images]
    masks_by_image: list[list] = [[] for _ in annotations.images]
    has_masks = bool(records) and all(image.size for image in annotations.images)
    has_masks &= all(isinstance(record, dict) and record.get("segmentation") for record in records)
    unknown_class_counts: Counter[str] = Counter()
    copy_prediction_count = 0

    def find_image_index(record: dict) -> int | None:
        if "image_id" not in record:
            return name_index.find_image(record["file_name"])
        image_id = as_id(record["image_id"])
        if image_id not in index_by_id:
            raise ValueError(f"the annotations have no image with id {record['image_id']}")
        return index_by_id[image_id]

    def find_label(record: dict) -> Any:
        if "category_id" in record:
            category_id = as_id(record["category_id"])
            if category_id not in annotations.category_labels:
                raise ValueError(f"the annotations have no category with id {category_id}")
            return annotations.category_labels[category_id]
        name = as_class_name(record["label"])
        if name not in label_by_name:
            unknown_class_counts[name] += 1
        return label_by_name.get(name)

    for record_index, record in enumerate(records):
        try:
            image_index = find_image_index(record)
            label = find_label(record)
            score = float(record["score"])
            if not math.isfinite(score):
                raise ValueError("its score is not finite")
            if image_index is None:
                copy_prediction_count += 1
            elif label is not None:
                box, mask = _read_box_and_mask(record, annotations.images[image_index], has_masks)
                rows_by_image[image_index].append((*box, label, score))
                masks_by_image[image_index].append(mask)
        except RECORD_ERRORS as error:
            raise create_record_error(path, f"prediction {record_index}", record, error) from error
    if len(records) > copy_prediction_count and not any(rows_by_image):
        raise InputError(f"No label in {path} is one of the classes {annotations.classes}.")
    if unknown_class_counts:
        reason = f"the annotations lack their classes: {dict(unknown_class_counts)}"
        warnings.warn(f"{path}: not scored, as {reason}", stacklevel=2)
    if copy_prediction_count:
        summary = f"{format_count(copy_prediction_count, 'prediction')} for copies of other images"
        warnings.warn(f"{path}: not scored: {summary}", stacklevel=2)
    return [
        _to_detections(rows, masks if has_masks else None)
        for rows, masks in zip(rows_by_image, masks_by_image, strict=True)
    ]


def infer_score_threshold(detections: Sequence[ImageDetections]) -> float | None:
    """Return the minimum score if `detections` seem to be thresholded, which lowers their AP."""
    min_scores = (float(image.scores.min()) for image in detections if len(image.scores))
    min_score = min(min_scores, default=0.0)
    # Top-k selection alone gives every image the same number of detections.
    is_top_k = len(detections) > 1 and len({len(image.scores) for image in detections}) == 1
    return min_score if not is_top_k and 0.1 <= min_score < 1 else None


def write_coco_results(records: Sequence[dict], path: Path) -> None:
    """Write a COCO results file. The format has no header, so the first record has the marker."""
    marked_records = [COCO_RESULTS_MARKER | record for record in records[:1]]
    write_text(path, json.dumps([*marked_records, *records[1:]]), OutputType.COCO_RESULTS)


def to_coco_results(
    image_id: int | str,
    ground_truth: GroundTruth,
    detections: ImageDetections,
    category_ids: Mapping[int, int | str],
) -> list[dict]:
    """Return COCO result records, in the orientation of the label file.

    Detections whose label is not in `category_ids` are dropped.
    """
    orientation = invert_orientation(ground_truth.applied_orientation)
    size = ground_truth.size and orient_size(ground_truth.size, orientation)
    boxes = orient_xywh_boxes(detections.xywh_boxes, orientation, size).round(2).tolist()
    records = []
    for index, label in enumerate(detections.labels.astype(int).tolist()):
        record: dict = {
            "image_id": image_id,
            "category_id": category_ids.get(label),
            "bbox": boxes[index],
            "score": round(float(detections.scores[index]), 5),
        }
        if detections.masks is not None:
            rle = detections.masks[index]
            if orientation > 1 and size:
                rle = orient_mask(rle, orientation, size)
            record["segmentation"] = as_json_rle(rle)
        records.append(record)
    return [record for record in records if record["category_id"] is not None]
