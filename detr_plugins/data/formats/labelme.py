"""LabelMe: one JSON file for each image."""

import base64
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from pycocotools import mask as mask_utils

from ...errors import RECORD_ERRORS
from ...image.exif import Size, orient_size
from ...structures.annotations import Annotations, MaskMode
from ...structures.boxes import get_bounding_xywh
from ...structures.class_names import as_class_name
from ...structures.polygons import as_one_polygon, as_segmentation
from ...structures.rle import encode_dense_mask, encode_mask
from ...text_files import read_json
from ..discovery.file_index import FileIndex, get_stem
from ..discovery.image_paths import iterate_path_variants
from ..discovery.pairing import (
    DiscoveredFiles,
    Pairs,
    match_images_by_stem,
    pair_images_with_labels,
)
from ..discovery.split_assignment import assign_splits, get_split_directories
from .coco_records import create_record_error, parse_flag
from .per_image import LabeledImage, Shape, build_annotations, probe_images

type Geometry = np.ndarray | dict  # A polygon's (n, 2) points, or RLE.

_ZERO_AREA_TYPES = ("point", "points", "line", "linestrip")
_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(32) / 32).view(float).reshape(-1, 2)


def _parse_mask(base64_png: str, top_left: np.ndarray, size: Size) -> dict:
    """Return the RLE of a mask crop that starts at the pixel `top_left` of an image of `size`."""
    crop = PIL.Image.open(io.BytesIO(base64.b64decode(base64_png))).convert("L")
    mask = PIL.Image.new("L", size[::-1])
    mask.paste(crop, (int(top_left[0]), int(top_left[1])))
    return encode_dense_mask(np.asarray(mask) > 0)


def _parse_geometry(record: dict, size: Size) -> Geometry:
    points = np.array(record["points"], float).reshape(-1, 2)
    shape_type = record.get("shape_type") or "polygon"
    if not len(points) or not np.isfinite(points).all():
        raise ValueError("'points' is empty, or has a value that is not finite")
    if shape_type == "circle":
        radius = np.linalg.norm(points[1] - points[0])
        return points[0] + radius * _UNIT_CIRCLE
    if shape_type == "mask":
        return _parse_mask(record["mask"], points.min(0), size)
    if shape_type == "rectangle":
        left, top = points.min(0)
        right, bottom = points.max(0)
        return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    if shape_type not in _POLYGON_TYPES:
        raise ValueError(f"the shape_type {shape_type!r} is not supported")
    return points


def _merge_geometries(name: str, geometries: list, size: Size, is_ignored: bool) -> Shape:
    polygons = [points.ravel().tolist() for points in geometries if not isinstance(points, dict)]
    rles = [rle for rle in geometries if isinstance(rle, dict)]
    if not rles:
        return Shape(name, get_bounding_xywh(np.concatenate(geometries)), polygons, is_ignored)
    merged_rle = mask_utils.merge([*rles, encode_mask(polygons, size)])
    return Shape(name, mask_utils.toBbox(merged_rle).tolist(), merged_rle, is_ignored)


def _parse_shapes(file: str, records: list, size: Size, repairs: Counter[str]) -> list[Shape]:
    """Return one object for the records that share a label and a group_id. Update `repairs`."""
    geometries_by_key: dict[tuple, list[Geometry]] = defaultdict(list)
    difficult_keys = set()
    for index, record in enumerate(records):
        try:
            name = as_class_name(record["label"])
            if name == "__ignore__" or record.get("shape_type") in _ZERO_AREA_TYPES:
                continue
            geometry = _parse_geometry(record, size)
            if isinstance(geometry, np.ndarray) and len(geometry) < 3:
                repairs["polygons of fewer than three points dropped"] += 1
                continue
            group_id = record.get("group_id")
            key = (name, ("ungrouped", index) if group_id is None else group_id)
            geometries_by_key[key].append(geometry)
            if parse_flag(record, "difficult"):  # X-AnyLabeling writes this flag.
                difficult_keys.add(key)
        except (*RECORD_ERRORS, OSError) as error:
            raise create_record_error(Path(file), f"shapes[{index}]", record, error) from error
    return [
        _merge_geometries(key[0], geometries, size, key in difficult_keys)
        for key, geometries in geometries_by_key.items()
    ]


def _parse_image_size(file: str, document: dict) -> Size | None:
    try:
        height = int(float(document.get("imageHeight") or 0))
        width = int(float(document.get("imageWidth") or 0))
    except RECORD_ERRORS as error:
        raise create_record_error(
            Path(file), "imageHeight or imageWidth", document, error
        ) from error
    return (height, width) if min(height, width) > 0 else None


def _find_images(
    file_index: FileIndex, file: str, document: dict, images_by_stem: Mapping[str, list[str]]
) -> list[str]:
    """Find a label file's images. Its stem precedes `imagePath`, which is stale after a rename."""
    directory = os.path.dirname(file)
    stem = get_stem(file)
    image_path = str(document.get("imagePath") or "").replace("\\", "/")

    def find_first_existing(*relative_paths: str) -> list[str]:
        paths = (os.path.normpath(os.path.join(directory, path)) for path in relative_paths)
        return next(([path] for path in paths if file_index.has_file(path)), [])

    image_name = stem + os.path.splitext(image_path)[1]
    return (
        find_first_existing(os.path.join(os.path.dirname(image_path), image_name), image_name)
        or images_by_stem.get(os.path.join(directory, stem))
        or find_first_existing(*iterate_path_variants(image_path))
        or ([file] if document.get("imageData") else [])  # The image is embedded in the file.
    )


def _match_images(
    file_index: FileIndex, documents: Mapping[str, dict | None]
) -> dict[str, list[str]]:
    """Return the images of each label file."""
    images_by_stem = defaultdict(list)
    for image in file_index.get_images():
        images_by_stem[os.path.splitext(image)[0]].append(image)
    matches = {
        file: _find_images(file_index, file, document or {}, images_by_stem)
        for file, document in documents.items()
    }
    if not all(matches.values()):
        stem_matches = match_images_by_stem(file_index, list(matches))
        matches = {file: images or stem_matches[file] for file, images in matches.items()}
    for file, images in matches.items():
        if not images and documents[file] is None:
            read_json(Path(file))  # Raise its parse error, as it may have had an embedded image.
    return matches


def discover_files(file_index: FileIndex, documents: Mapping[str, dict | None]) -> DiscoveredFiles:
    """Pair the label files with images. `documents` is `JsonFiles.labelme`."""
    matches = _match_images(file_index, documents)
    all_pairs, unmatched_labels, duplicate_labels = pair_images_with_labels(matches)
    pairs_by_split = assign_splits(file_index, all_pairs)
    sources = get_split_directories(pairs_by_split)

    def read_split(split: str, pairs: Pairs | None, masks: MaskMode) -> Annotations:
        pairs = pairs or pairs_by_split[split]
        images = []
        repairs: Counter[str] = Counter()
        for image_path, info in zip(pairs, probe_images(sources[split], list(pairs)), strict=True):
            file = str(pairs[image_path])
            document = documents[file] or read_json(Path(file))
            stated_size = _parse_image_size(file, document)
            oriented_size = orient_size(info.size, info.orientation)
            size = info.size if stated_size == info.size else oriented_size
            shapes = _parse_shapes(file, document["shapes"], size, repairs)
            images.append(LabeledImage(image_path, info, shapes, stated_size, file))
        return build_annotations(sources[split], images, masks, repairs=repairs)

    return DiscoveredFiles(
        "LabelMe",
        sources,
        lambda: pairs_by_split,
        read_split,
        unmatched_labels=unmatched_labels,
        duplicate_labels=duplicate_labels,
    )


def _to_shape_records(xyxy_box: list[float], mask: Any) -> list[dict[str, Any]]:
    """Return an object's polygons, or its rectangle if `mask` is missing or empty."""
    polygons = as_segmentation(mask) if mask else []
    if isinstance(polygons, dict):  # X-AnyLabeling rejects a file with the shape_type `mask`.
        rle = polygons
        polygons = [as_one_polygon(rle, rle["size"])] if mask_utils.area(rle) else []
    if not polygons:
        return [{"shape_type": "rectangle", "points": [xyxy_box[:2], xyxy_box[2:]]}]
    return [
        {"shape_type": "polygon", "points": np.reshape(polygon, (-1, 2)).tolist()}
        for polygon in polygons
    ]


def serialize_labels(
    annotations: Annotations, image_names: list[str], split: str
) -> dict[str, str]:
    """Return each label file's text by its relative path. The images are in the same directory."""
    texts = {}
    for image_index, image_name in enumerate(image_names):
        ground_truth = annotations.get_ground_truth(image_index)
        xyxy_boxes = ground_truth.xyxy_boxes.tolist()
        masks = ground_truth.masks or [None] * len(xyxy_boxes)
        shapes = []
        for index, label in enumerate(ground_truth.labels):
            records = _to_shape_records(xyxy_boxes[index], masks[index])
            group_id = index if len(records) > 1 else None
            shared_fields = {"label": annotations.classes[label], "group_id": group_id, "flags": {}}
            shapes += [{**shared_fields, **record} for record in records]
        height, width = ground_truth.size or (None, None)
        document: dict[str, Any] = {
            "version": "5.4.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": image_name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        texts[f"{get_stem(image_name)}.json"] = json.dumps(document, indent=1)
    return texts
