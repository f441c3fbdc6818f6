"""Comparing two label sets of one image, within the rounding error of a format conversion."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as coco_mask

from ...errors import RECORD_ERRORS
from ...image.exif import Size
from ...structures.annotations import Annotations, MaskMode
from ...structures.polygons import as_segmentation
from ...structures.rle import check_rle, encode_mask
from .pairing import Candidate, Pairs

# Truncating to integers moves an edge by up to a pixel, and VOC's origin by another.
_TOLERANCE_PIXELS = 2
_TOLERANCE_FRACTION = 0.001  # Of the width or height, for YOLO rows with three decimals.


class ImageObjects(NamedTuple):
    size: Size
    keys: np.ndarray  # Only objects with equal keys can match.
    xyxy: np.ndarray  # (n, 4) in pixels, clipped to the image.
    masks: Sequence[Any]
    is_optional: np.ndarray  # A conversion may have dropped these.

    @classmethod
    def from_boxes(cls, size: Size, names: Sequence[str], xyxy_boxes: np.ndarray) -> Self:
        """Return objects without masks, whose keys are `names` without regard to case."""
        xyxy = np.sort(xyxy_boxes.reshape(-1, 2, 2), 1).clip(0, size[::-1]).reshape(-1, 4)
        keys = [name.casefold() for name in names]
        first_indices: dict[tuple, int] = {}
        rows = enumerate(zip(keys, *xyxy.T.tolist(), strict=True))
        is_repeated = np.array([first_indices.setdefault(row, i) != i for i, row in rows], bool)
        is_degenerate = (xyxy[:, 2:] - xyxy[:, :2] <= 1).any(1)
        return cls(size, np.array(keys, str), xyxy, [None] * len(keys), is_repeated | is_degenerate)


def get_image_objects(annotations: Annotations, index: int, compare_flags: bool) -> ImageObjects:
    """Return the objects of one image. Pass `compare_flags` if both sides have one format."""
    ground_truth = annotations.get_ground_truth(index)
    assert ground_truth.size is not None
    is_flagged = ground_truth.crowd | ground_truth.ignored
    names = [annotations.classes[label] for label in ground_truth.labels.tolist()]
    if compare_flags:
        names = [f"{name} {flag}" for name, flag in zip(names, is_flagged.tolist(), strict=True)]
    objects = ImageObjects.from_boxes(ground_truth.size, names, ground_truth.xyxy_boxes)
    return objects._replace(
        masks=ground_truth.masks or objects.masks,
        is_optional=objects.is_optional | (is_flagged & (not compare_flags)),
    )


def _encode_rle(mask: Any, size: Size) -> dict | None:
    """Return the RLE, or None for an invalid mask, which a box-only model never reads."""
    try:
        rle = encode_mask(as_segmentation(mask), size)
        check_rle(rle)
    except RECORD_ERRORS:
        return None
    return rle if tuple(rle["size"]) == size else None


def _are_masks_equal(masks: Sequence[Any], xyxy: np.ndarray, size: Size) -> bool:
    """Compare with a tolerance of one pixel along the contour. A mask that fills its box is a box."""
    if not all(masks) or masks[0] == masks[1]:
        return True
    rles = [_encode_rle(mask, size) for mask in masks]
    if not all(rles):
        return True
    width, height = xyxy[2:] - xyxy[:2]
    tolerance = 2 * (width + height)
    areas = coco_mask.area(rles).astype(float)
    intersection = float(coco_mask.area(coco_mask.merge(rles, intersect=True)))
    return areas.max() >= width * height - tolerance or areas.sum() - 2 * intersection <= tolerance


def are_objects_equal(
    first: ImageObjects, second: ImageObjects, *, tolerance_pixels: float = _TOLERANCE_PIXELS
) -> bool:
    """Match the objects one to one, nearest first, and return whether all required ones match."""
    tolerance = tolerance_pixels + _TOLERANCE_FRACTION * np.tile(first.size[::-1], 2)
    distances = (abs(first.xyxy[:, None] - second.xyxy) / tolerance).max(2)
    rows, columns = np.nonzero((distances <= 1) & (first.keys[:, None] == second.keys))
    optional_counts = first.is_optional[rows].astype(int) + second.is_optional[columns]
    order = np.lexsort((distances[rows, columns], optional_counts))
    first_matched = np.zeros(len(first.keys), bool)
    second_matched = np.zeros(len(second.keys), bool)
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        is_available = not (first_matched[row] or second_matched[column])
        masks = first.masks[row], second.masks[column]
        if is_available and _are_masks_equal(masks, first.xyxy[row], first.size):
            first_matched[row] = second_matched[column] = True
    return all(first_matched | first.is_optional) and all(second_matched | second.is_optional)


def read_candidates(candidates: Iterable[Candidate]) -> dict[Candidate, tuple[Annotations, int]]:
    """Read in batches, and return each candidate's annotations and image index."""
    batches: dict[tuple, Pairs] = defaultdict(dict)
    label_counts: Counter[tuple] = Counter()  # A batch holds one label file for each image.
    for discovered, split, image, label in dict.fromkeys(candidates):
        label_counts[discovered, split, image] += 1
        batches[discovered, split, label_counts[discovered, split, image]][image] = label
    results = {}
    for (discovered, split, _), pairs in batches.items():
        annotations = discovered.read_split(split, pairs, MaskMode.OPTIONAL).drop_stuff()
        for index, image in enumerate(annotations.get_image_paths()):
            results[Candidate(discovered, split, image, pairs[image])] = annotations, index
    return results


def find_label_conflicts(
    candidate_pairs: Sequence[tuple[Candidate, Candidate]],
) -> list[tuple[Candidate, Candidate]]:
    """Return the pairs whose labels differ. The images of each pair have equal content."""
    results = read_candidates(chain.from_iterable(candidate_pairs))
    conflicts = []
    for pair in candidate_pairs:
        compare_flags = pair[0].discovered.format == pair[1].discovered.format
        objects = (get_image_objects(*results[candidate], compare_flags) for candidate in pair)
        if not are_objects_equal(*objects):
            conflicts.append(pair)
    return conflicts
