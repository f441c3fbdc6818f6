"""Validating annotations against their image files, and applying the files' EXIF orientation."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from ...errors import InputError
from ...image.decode import ImageInfo, probe_image
from ...image.exif import orient_size, orient_xywh_boxes
from ...structures.annotations import Annotations, ImageRecord
from ...structures.rle import orient_mask

# In a split with more images, a JPEG file with valid start and end markers is not decoded.
MAX_DECODED_IMAGES = 10_000


def probe_images_by_id(source: Path, paths_by_id: Mapping[Any, str]) -> list[ImageInfo]:
    """Probe each image file. An error names the label `source` and the image id."""
    skip_jpeg_decoding = len(paths_by_id) > MAX_DECODED_IMAGES

    def probe_image_by_id(image_id: Any) -> ImageInfo:
        try:
            return probe_image(paths_by_id[image_id], skip_jpeg_decoding=skip_jpeg_decoding)
        except InputError as error:
            raise InputError(f"{source}, image id {image_id}: {error}") from error

    with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as executor:
        warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
        if skip_jpeg_decoding:  # Decoding releases the GIL, but parsing headers does not.
            return list(map(probe_image_by_id, paths_by_id))
        return list(executor.map(probe_image_by_id, paths_by_id))


def _are_labels_oriented(source: Path, image: ImageRecord, info: ImageInfo) -> bool | None:
    """Return whether the labels are for the image after its EXIF orientation, or None if unknown."""
    oriented_size = orient_size(info.size, info.orientation)
    if image.size is not None and image.size not in (info.size, oriented_size):
        raise InputError(
            f"{source}, image id {image.id}: the labels state the size "
            f"{image.size[1]}×{image.size[0]}, but {image.path} is "
            f"{oriented_size[1]}×{oriented_size[0]}. Was it resized or rotated after labeling?"
        )
    if image.size is None or info.size == oriented_size:
        return None
    return image.size == oriented_size


def validate_images(
    annotations: Annotations, image_infos: Sequence[ImageInfo] | None = None
) -> Annotations:
    """Check the images' sizes, complete their records, and orient the objects like the images.

    Args:
        image_infos: The result of `probe_image` for each image, if the caller has it already.
    """
    if not image_infos:
        paths_by_id = {image.id: str(image.path) for image in annotations.images}
        image_infos = probe_images_by_id(annotations.path, paths_by_id)
    oriented_flags = [
        _are_labels_oriented(annotations.path, image, info)
        for image, info in zip(annotations.images, image_infos, strict=True)
    ]
    # One tool wrote the whole file, so the majority decides for the images that are ambiguous.
    is_majority_oriented = oriented_flags.count(True) >= oriented_flags.count(False)

    images = []
    repairs = Counter(annotations.repairs)
    for image, info, flag in zip(annotations.images, image_infos, oriented_flags, strict=True):
        is_oriented = is_majority_oriented if flag is None else flag
        images.append(
            image._replace(
                size=orient_size(info.size, info.orientation),
                applied_orientation=1 if is_oriented else info.orientation,
                content_hash=info.content_hash,
                pixel_range=info.pixel_range,
            )
        )
        if info.orientation > 1:
            decision = "upright" if is_oriented else "as stored, and turned upright"
            reason = "though their sizes do not tell" if flag is None else "as their sizes say"
            repairs[f"images with an EXIF rotation labelled {decision}, {reason}"] += 1
    return _orient_objects(replace(annotations, images=images, repairs=repairs))


def _orient_objects(annotations: Annotations) -> Annotations:
    xywh_boxes = annotations.xywh_boxes.copy()
    masks = copy(annotations.masks)
    for image_index, image in enumerate(annotations.images):
        orientation = image.applied_orientation
        if orientation > 1 and image.size:
            objects = annotations.get_object_slice(image_index)
            xywh_boxes[objects] = orient_xywh_boxes(xywh_boxes[objects], orientation, image.size)
            if masks is not None:
                for index in range(objects.start, objects.stop):
                    masks[index] = orient_mask(masks[index], orientation, image.size)
    return replace(annotations, xywh_boxes=xywh_boxes, masks=masks)
