"""Building annotations for the formats that have one label file for each image."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...image.decode import ImageInfo
from ...image.exif import Size
from ...structures.annotations import Annotations, MaskMode
from ...text_files import disable_gc
from .coco_records import parse_document, report_missing_masks
from .image_validation import probe_images_by_id, validate_images


class Shape(NamedTuple):
    """One object of a label file."""

    name: str  # Its class.
    xywh_box: Sequence[float]  # In pixels. It becomes a COCO record's bbox.
    segmentation: Any = None  # Polygons or RLE.
    is_ignored: bool = False
    rotation_degrees: float = 0  # Of the box, about its center.


class LabeledImage(NamedTuple):
    path: str
    info: ImageInfo
    shapes: Sequence[Shape]
    size: Size | None  # In the shapes' coordinates, which may precede the EXIF orientation.
    label_path: str | None = None


def probe_images(source: Path, image_paths: Sequence[str]) -> list[ImageInfo]:
    """Probe each image file, under the image id that `build_annotations` gives it."""
    return probe_images_by_id(source, dict(enumerate(image_paths, 1)))


def _to_coco_record(shape: Shape, image_id: int, category_id: int) -> dict:
    record = {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": list(shape.xywh_box),
        "segmentation": shape.segmentation,
        "ignore": shape.is_ignored,
    }
    if shape.rotation_degrees:
        record["attributes"] = {"rotation": shape.rotation_degrees}
    return record


def _to_coco_document(images: Sequence[LabeledImage], classes: Sequence[str]) -> dict[str, list]:
    category_ids = {name: index for index, name in enumerate(classes)}
    common_directory = os.path.commonpath({os.path.dirname(image.path) for image in images})
    prefix = os.path.join(common_directory, "")
    image_records = []
    object_records = []
    for image_id, image in enumerate(images, 1):
        height, width = image.size or (0, 0)
        name = image.path.removeprefix(prefix)
        image_records.append({"id": image_id, "file_name": name, "height": height, "width": width})
        for shape in image.shapes:
            object_records.append(_to_coco_record(shape, image_id, category_ids[shape.name]))
    # A document needs a category, so images without any objects get a placeholder.
    categories = [
        {"id": index, "name": name} for index, name in enumerate(classes or ["background"])
    ]
    return {"images": image_records, "annotations": object_records, "categories": categories}


@disable_gc()
def build_annotations(
    source: Path,
    images: Sequence[LabeledImage],
    masks: MaskMode = MaskMode.SKIP,
    classes: Sequence[str] | None = None,
    repairs: Counter[str] | None = None,
) -> Annotations:
    """Convert the shapes to COCO records, so that all formats share one validation.

    Args:
        source: The file or directory that messages name.
        classes: By default, the names of the shapes in alphabetical order.
        repairs: The repairs that the format's reader has counted.
    """
    classes = classes or sorted({shape.name for image in images for shape in image.shapes})
    document = _to_coco_document(images, classes)
    repairs = Counter(repairs)
    if masks is not MaskMode.SKIP:
        locations = [
            image.label_path or image.path
            for image in images
            for shape in image.shapes
            if not shape.segmentation
        ]
        if locations:
            object_count = len(document["annotations"])
            repairs += report_missing_masks(masks, locations[0], len(locations), object_count)
            masks = MaskMode.SKIP
    annotations = parse_document(source, document, masks)
    image_records = [
        record._replace(path=image.path, split_key=os.path.basename(image.path))
        for record, image in zip(annotations.images, images, strict=True)
    ]
    annotations = replace(annotations, images=image_records, repairs=annotations.repairs + repairs)
    return validate_images(annotations, [image.info for image in images])
