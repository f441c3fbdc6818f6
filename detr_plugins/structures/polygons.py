"""Converting masks to the polygons and crops that label files and drawing need."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from ..errors import RECORD_ERRORS
from ..image.decode import read_segment_ids
from ..image.exif import Size
from .detections import INSTANCE_OFFSET
from .rle import (
    MaskCrop,
    PanopticSegment,
    check_rle,
    decode_mask_crop,
    encode_dense_mask,
    encode_mask,
)

type LabeledMasks = list[tuple[int, Any]]

_MIN_POLYGON_IOU = 0.95  # Simplified polygons replace a mask only if they reach this IoU with it.
_SIMPLIFICATION_TOLERANCES = (2, 1, 0)  # In pixels.


def as_segmentation(mask: Any) -> list | dict:
    """Return `mask` as polygons of at least three vertices, or as compressed RLE."""
    if isinstance(mask, PanopticSegment):
        return encode_dense_mask(read_segment_ids(mask.png, mask.orientation) == mask.id)
    if isinstance(mask, list):
        return [polygon for polygon in mask if len(polygon) >= 6]
    counts = encode_mask(mask, mask["size"])["counts"]
    return {"size": mask["size"], "counts": counts.encode() if isinstance(counts, str) else counts}


def pair_labels_with_masks(labels: Iterable[int], masks: Iterable[Any] | None) -> LabeledMasks:
    pairs = zip(labels, masks or (), strict=False)
    return [(label, mask) for label, mask in pairs if mask is not None]


def encode_segment_masks(segments: np.ndarray) -> LabeledMasks:
    """Return the label and RLE of each segment in a (height, width) map of panoptic ids."""
    return [
        (segment_id % INSTANCE_OFFSET, encode_dense_mask(segments == segment_id))
        for segment_id in np.unique(segments).tolist()
        if segment_id >= 0
    ]


def iterate_mask_crops(masks: LabeledMasks, size: Size) -> Iterator[tuple[int, MaskCrop]]:
    """Decode masks for drawing. Invalid masks are skipped, because a box model never reads them."""
    for label, mask in masks:
        with suppress(*RECORD_ERRORS):
            rle = encode_mask(as_segmentation(mask), size)
            check_rle(rle)
            yield label, decode_mask_crop(rle)


def _find_contours(crop: MaskCrop, retrieval_mode: int) -> list[np.ndarray]:
    """Return the contours along the pixels' edges, each as (n, 2) x and y in the whole mask."""
    if not crop.pixels.size:
        return []
    # OpenCV traces pixel centers. At twice the resolution, those round to the pixel edges.
    upsampled = crop.pixels.astype(np.uint8).repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(upsampled, retrieval_mode, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour[:, 0] + 1) // 2 + (crop.left, crop.top) for contour in contours]


def _drop_repeated_vertices(polygon: np.ndarray) -> np.ndarray:
    return polygon[(polygon != np.roll(polygon, 1, 0)).any(1)]


def as_one_polygon(mask: Any, size: Size) -> np.ndarray:
    """Return (n, 2) x and y of a polygon that encloses the same pixels as `mask`.

    Holes and further components are connected to it by edges of zero width.
    """
    segmentation = as_segmentation(mask)
    if isinstance(segmentation, list) and len(segmentation) == 1:
        return np.reshape(segmentation[0], (-1, 2))
    crop = decode_mask_crop(encode_mask(segmentation, size))
    polygon, *contours = _find_contours(crop, cv2.RETR_LIST) or [np.empty((0, 2))]
    for contour in contours:
        nearest = abs(polygon - contour[0]).sum(1).argmin()
        polygon = np.concatenate([polygon[: nearest + 1], contour, contour[:1], polygon[nearest:]])
    return _drop_repeated_vertices(polygon)


def as_editable_segmentation(rle: dict) -> list | dict:
    """Return polygons with few vertices, for editing by hand. A mask with large holes stays RLE."""
    contours = _find_contours(decode_mask_crop(rle), cv2.RETR_EXTERNAL)
    contours = [_drop_repeated_vertices(contour).astype(np.int32) for contour in contours]
    for tolerance in _SIMPLIFICATION_TOLERANCES:
        simplified = (cv2.approxPolyDP(contour, tolerance, closed=True) for contour in contours)
        polygons = [contour.ravel().tolist() for contour in simplified if len(contour) >= 3]
        iou = mask_utils.iou([encode_mask(polygons, rle["size"])], [rle], [0])[0, 0]
        if iou >= _MIN_POLYGON_IOU:
            return polygons
    return rle if contours else []
