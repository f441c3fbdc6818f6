"""Parsing COCO records, in the variants that labeling tools write. Every format ends up here."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ...errors import RECORD_ERRORS, InputError
from ...structures.annotations import Annotations, ImageRecord, MaskMode
from ...structures.boxes import get_bounding_xywh
from ...structures.class_names import as_class_name
from ...structures.rle import PanopticSegment, encode_mask
from ...text_files import disable_gc

_BACKGROUND_NAMES = {"background", "_background_", "__background__"}
_FLAG_VALUES = {
    None: False,
    "": False,
    "0": False,
    "false": False,
    "1": True,
    "true": True,
    0: False,
    1: True,
}
_EMPTY_BBOX = [math.inf, math.inf, -math.inf, -math.inf]  # TACO's, for a polygon without points.


class NoMasksError(InputError):
    """Masks are required, and an object has none."""


class _Categories(NamedTuple):
    names: dict[int | str, str]  # By category id, in the order of the ids.
    root_names: set[str]  # Those that are the supercategory of every other category.
    stuff_names: set[str]


def report_missing_masks(
    masks: MaskMode, first_location: str, missing_count: int, object_count: int | None = None
) -> Counter[str]:
    """Return the entry of `Annotations.repairs` for objects without a mask.

    Args:
        masks: If it is `REQUIRED`, this raises `NoMasksError`.
        first_location: The file or record of the first such object, for the message.
        missing_count: The number of such objects.
        object_count: The number of all objects. If none of them has a mask, there is no entry.
    """
    if masks is MaskMode.REQUIRED:
        raise NoMasksError(
            f"{first_location}: an object has no segmentation, and this model needs masks for "
            f"training or evaluation. Objects without one: {missing_count}."
        )
    description = (
        "objects have only a box, so no masks are scored or trained on; "
        f"the first is in {first_location}"
    )
    return Counter({description: missing_count} if missing_count != object_count else {})


def as_id(value: Any) -> int | str:
    """Normalize an id, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, str):
        return int(value) if value.strip().removeprefix("-").isdecimal() else value
    if isinstance(value, (int, float)) and value == int(value):
        return int(value)
    raise ValueError(f"the id {value!r} is neither an integer nor a string")


def as_xywh_box(value: Any) -> tuple[float, float, float, float]:
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f"the bbox {value!r} is not four numbers")
    x, y, width, height = map(float, value)
    if not math.isfinite(x + y + width + height):
        raise ValueError(f"the bbox {value!r} is not finite")
    return x, y, width, height


def parse_flag(record: dict, key: str) -> bool:
    value = record.get(key)
    flag = _FLAG_VALUES.get(value.lower() if isinstance(value, str) else value)
    if flag is None:
        raise ValueError(f"{key} must be 0 or 1, but is {value!r}")
    return flag


def create_record_error(path: Path, location: str, record: Any, error: Exception) -> InputError:
    cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
    return InputError(f"{path}, {location}: {cause}. The record starts with {str(record)[:160]}")


@disable_gc()
def parse_document(path: Path, document: Any, masks: MaskMode = MaskMode.SKIP) -> Annotations:
    """Parse the JSON content of `path`, without `repair_boxes`. A panoptic file always has masks."""
    for key in ("images", "categories"):
        value = document.get(key) if isinstance(document, dict) else None
        if not isinstance(value, list) or not value:
            raise InputError(f"{path} lists no {key}, so it cannot be read as COCO annotations.")
    records = document.get("annotations", [])
    if not isinstance(records, list):
        raise InputError(f"{path}: 'annotations' must be a list, not {type(records).__name__}.")
    categories = _parse_categories(path, document["categories"])
    classes = list(dict.fromkeys(categories.names.values()))
    class_labels = {name: label for label, name in enumerate(classes)}
    category_labels = {key: class_labels[name] for key, name in categories.names.items()}
    images = _parse_images(path, document["images"])
    if records and isinstance(records[0], dict) and "segments_info" in records[0]:
        records = list(_flatten_panoptic_records(path, records))
        masks = MaskMode.REQUIRED

    table, segmentations, repairs = _parse_objects(path, records, images, category_labels, masks)
    order = np.argsort(table[:, 0], kind="stable")
    table = table[order]
    labels = table[:, 1].astype(int)
    unused_classes = set(classes) - {classes[label] for label in np.unique(labels)}
    # Roboflow adds a supercategory of all classes, and other tools add a background class.
    placeholders = {
        name
        for name in unused_classes
        if name in categories.root_names or name.lower() in _BACKGROUND_NAMES
    }
    return Annotations(
        path,
        classes,
        category_labels,
        placeholders=placeholders,
        stuff=categories.stuff_names,
        images=images,
        image_indices=table[:, 0].astype(int),
        labels=labels,
        xywh_boxes=table[:, 2:6],
        areas=table[:, 6],
        crowd=table[:, 7] != 0,
        ignored=table[:, 8] != 0,
        masks=None if segmentations is None else np.fromiter(segmentations, object)[order],
        repairs=repairs,
    )


def _sort_by_id[T](values: dict[int | str, T]) -> dict[int | str, T]:
    """Sort by key, with integers before strings."""
    return {key: values[key] for key in sorted(values, key=lambda key: (isinstance(key, str), key))}


def _parse_categories(path: Path, records: list) -> _Categories:
    names: dict[int | str, str] = {}
    supercategories = {}
    stuff_names = set()
    for index, record in enumerate(records):
        try:
            category_id = as_id(record["id"])
            name = as_class_name(record["name"])
            first_name = names.setdefault(category_id, name)
            if first_name != name:
                raise ValueError(
                    f"category id {category_id} is used for both {first_name!r} and {name!r}"
                )
            supercategories[name] = str(record.get("supercategory"))
            if not _FLAG_VALUES[record.get("isthing", 1)]:
                stuff_names.add(name)
        except RECORD_ERRORS as error:
            raise create_record_error(path, f"categories[{index}]", record, error) from error
    child_counts = Counter(parent for name, parent in supercategories.items() if parent != name)
    root_names = {name for name, count in child_counts.items() if count == len(supercategories) - 1}
    return _Categories(_sort_by_id(names), root_names, stuff_names)


def _parse_images(path: Path, records: list) -> list[ImageRecord]:
    images: dict[int | str, ImageRecord] = {}
    for index, record in enumerate(records):
        try:
            height, width = (int(float(record.get(key) or 0)) for key in ("height", "width"))
            size = (height, width) if min(height, width) > 0 else None
            name = record.get("file_name") or record["coco_url"].rpartition("/")[2]  # As in LVIS.
            image = ImageRecord(as_id(record["id"]), name.replace("\\", "/"), size)
            first_image = images.setdefault(image.id, image)
            if first_image != image:
                raise ValueError(
                    f"image id {image.id} is used for both {first_image.file_name} and {name}"
                )
        except RECORD_ERRORS as error:
            cause = KeyError("file_name") if error.args == ("coco_url",) else error
            raise create_record_error(path, f"images[{index}]", record, cause) from error
    return list(_sort_by_id(images).values())


def _flatten_panoptic_records(path: Path, records: list) -> Iterator[dict]:
    """Yield an object record for each segment. The PNG directory is `path` without its suffix."""
    for index, record in enumerate(records):
        try:
            png_path = str(path.with_suffix("") / record["file_name"])
            for segment in record["segments_info"]:
                yield {
                    **segment,
                    "image_id": record["image_id"],
                    "segmentation": PanopticSegment(png_path, segment["id"]),
                }
        except RECORD_ERRORS as error:
            raise create_record_error(path, f"annotations[{index}]", record, error) from error


def _parse_objects(
    path: Path,
    records: list,
    images: list[ImageRecord],
    category_labels: dict[int | str, int],
    masks: MaskMode,
) -> tuple[np.ndarray, list | None, Counter[str]]:
    """Return a table of the objects, their segmentations, and the repair counts.

    The table's nine columns are image index, label, x, y, width, height, area, iscrowd and ignore.
    """
    image_indices = {image.id: index for index, image in enumerate(images)}
    should_load_masks = masks is not MaskMode.SKIP
    rows = []
    segmentations = []
    indices_without_mask = []
    repairs: Counter[str] = Counter()
    records_by_id: dict[Any, dict] = {}
    for index, record in enumerate(records):
        try:
            first_record = records_by_id.setdefault(record.get("id"), record)
            if first_record is not record and first_record == record and "id" in record:
                repairs["repeated records dropped"] += 1
                continue
            box = _parse_box(record, repairs)
            if box is None:
                continue
            area = float(record.get("area") or box[2] * box[3])
            if not math.isfinite(area):
                raise ValueError(f"the area {area} is not finite")
            image_index = _resolve_id(record, "image_id", image_indices)
            label = _resolve_id(record, "category_id", category_labels)
            is_crowd = parse_flag(record, "iscrowd")
            is_ignored = parse_flag(record, "ignore")
            rows.append((image_index, label, *box, area, is_crowd, is_ignored))
            if should_load_masks:
                segmentations.append(_get_segmentation(record))
                if not segmentations[-1]:
                    indices_without_mask.append(index)
        except RECORD_ERRORS as error:
            raise create_record_error(path, f"annotations[{index}]", record, error) from error
    if indices_without_mask:
        location = f"{path}, annotations[{indices_without_mask[0]}]"
        repairs += report_missing_masks(masks, location, len(indices_without_mask), len(rows))
    has_masks = should_load_masks and not indices_without_mask
    return np.array(rows, float).reshape(-1, 9), segmentations if has_masks else None, repairs


def _get_segmentation(record: dict) -> Any:
    """Return the record's segmentation, with the outer list that a single polygon may lack."""
    segmentation = record.get("segmentation")
    if isinstance(segmentation, list) and segmentation and not isinstance(segmentation[0], list):
        return [segmentation]
    return segmentation


def _parse_box(record: dict, repairs: Counter[str]) -> tuple[float, ...] | None:
    """Return the record's axis-aligned xywh box, or None to drop the record. Update `repairs`."""
    bbox = record.get("bbox")
    segmentation = _get_segmentation(record)
    if bbox == _EMPTY_BBOX:
        bbox = None
        if not segmentation or not any(segmentation):
            repairs["empty boxes dropped"] += 1
            return None
    box = as_xywh_box(bbox or _compute_segmentation_box(segmentation))
    attributes = record.get("attributes")
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    if not bbox or degrees % 180 == 0:
        return box
    repairs["rotated boxes replaced by the upright box around them"] += 1
    return _enclose_rotated_box(box, degrees)  # CVAT stores the box before its rotation.


def _enclose_rotated_box(xywh_box: tuple[float, ...], degrees: float) -> tuple[float, ...]:
    """Return the xywh bounding box of `xywh_box` after a rotation about its center."""
    x, y, width, height = xywh_box
    cosine = abs(round(math.cos(math.radians(degrees)), 12))
    sine = abs(round(math.sin(math.radians(degrees)), 12))
    outer_width = width * cosine + height * sine
    outer_height = width * sine + height * cosine
    return x + (width - outer_width) / 2, y + (height - outer_height) / 2, outer_width, outer_height


def _resolve_id(record: dict, key: str, indices_by_id: dict[int | str, int]) -> int:
    index = indices_by_id.get(record[key])
    if index is None:
        index = indices_by_id.get(as_id(record[key]))
    if index is None:
        raise ValueError(f"its {key} {record[key]!r} is not listed in the file")
    return index


def _compute_segmentation_box(segmentation: Any) -> list[float]:
    if not segmentation:
        raise KeyError("bbox")
    if isinstance(segmentation, dict):
        return mask_utils.toBbox(encode_mask(segmentation, segmentation["size"])).tolist()
    points = np.concatenate([np.array(polygon, float).reshape(-1, 2) for polygon in segmentation])
    return get_bounding_xywh(points)
