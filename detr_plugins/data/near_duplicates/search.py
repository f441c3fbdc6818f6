"""Finding near-duplicates among labeled images: within one set, and between two."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...image.near_duplicates import THUMBNAIL_EDGE, compare_thumbnails
from ...structures.annotations import Annotations, ImageRecord
from .neighbors import (
    NEIGHBOR_COUNT,
    compute_layout_descriptors,
    compute_luma_descriptors,
    find_neighbors,
)
from .thumbnail_cache import load_thumbnails

# How far the edges of one object's two boxes may differ.
_IMAGE_TOLERANCE = 0.015  # As a fraction of the image's size,
_BOX_TOLERANCE = 0.25  # plus a fraction of the box's size.


class SearchImage(NamedTuple):
    annotations: Annotations
    image_index: int
    thumbnail: np.ndarray
    descriptor: np.ndarray

    @property
    def record(self) -> ImageRecord:
        return self.annotations.images[self.image_index]

    def get_relative_boxes(self) -> np.ndarray:
        """Return the objects' xyxy boxes as fractions of the image's width and height."""
        ground_truth = self.annotations.get_ground_truth(self.image_index)
        assert ground_truth.size is not None
        return (ground_truth.xyxy_boxes / np.tile(ground_truth.size[::-1], 2)).clip(0, 1)


class Groups(NamedTuple):
    """The connected components of the near-duplicate relation."""

    labels: np.ndarray  # Each image's group, as the index of one of its members.
    edges: list[tuple[int, int]]  # A spanning tree of each group, from the most similar pairs.


def make_search_images(
    annotations: Annotations, thumbnails: Sequence[np.ndarray]
) -> list[SearchImage]:
    descriptors = np.hstack(
        [compute_luma_descriptors(thumbnails), compute_layout_descriptors(annotations)]
    )
    return [
        SearchImage(annotations, index, thumbnail, descriptors[index])
        for index, thumbnail in enumerate(thumbnails)
    ]


def load_search_images(*annotation_sets: Annotations) -> list[SearchImage]:
    """Return the images of the validated `annotation_sets`, in order, with their thumbnails."""
    return [
        image
        for annotations in annotation_sets
        for image in make_search_images(annotations, load_thumbnails(annotations.images))
    ]


def _is_region_equal(xyxy_box: np.ndarray, is_equal: np.ndarray) -> bool:
    """Return whether thumbnails show that a box has equal content. It must cover a pixel."""
    pixel_box = xyxy_box * THUMBNAIL_EDGE
    left, top = np.floor(pixel_box[:2]).astype(int)
    right, bottom = np.ceil(pixel_box[2:]).astype(int)
    area = (pixel_box[2:] - pixel_box[:2]).prod()
    return bool(area >= 1 and is_equal[top:bottom, left:right].all())


def _count_missing_objects(boxes: np.ndarray, other_boxes: np.ndarray, is_equal: np.ndarray) -> int:
    """Count the `boxes` whose objects neither `other_boxes` nor the pixels show in the other image."""
    tolerances = _IMAGE_TOLERANCE + _BOX_TOLERANCE * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    is_matched = (abs(boxes[:, None] - other_boxes) <= tolerances[:, None]).all(2).any(1)
    return sum(not _is_region_equal(box, is_equal) for box in boxes[~is_matched])


def _is_near_duplicate_pair(first: SearchImage, second: SearchImage) -> bool:
    """Compare the pixels, and then the labels, which reveal objects that are small or faint."""
    is_equal = compare_thumbnails(first.thumbnail, second.thumbnail)
    if is_equal is None:
        return False
    first_boxes = first.get_relative_boxes()
    second_boxes = second.get_relative_boxes()
    missing_count = _count_missing_objects(first_boxes, second_boxes, is_equal)
    missing_count += _count_missing_objects(second_boxes, first_boxes, is_equal)
    return missing_count <= (len(first_boxes) + len(second_boxes)) / 2


class _NeighborIndex:
    """Searches `images` in the order of their content hashes, so that their order has no effect."""

    def __init__(self, images: Sequence[SearchImage]) -> None:
        self._order = np.argsort(
            [str(image.record.content_hash) for image in images], kind="stable"
        )
        self._descriptors = np.array([images[index].descriptor for index in self._order])

    def find_pairs(self, is_query: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the result of `find_neighbors`, as indices into `images`."""
        order = self._order
        return order[find_neighbors(self._descriptors, is_query[order], groups[order])]


def match_near_duplicates(
    queries: Sequence[SearchImage], references: Sequence[SearchImage]
) -> dict[int, SearchImage]:
    """Return a near-duplicate in `references` for each of the `queries` that has one, by index."""
    if not (queries and references):
        return {}
    images = [*queries, *references]
    is_query = np.arange(len(images)) < len(queries)
    matches = {}
    for query, neighbor in _NeighborIndex(images).find_pairs(is_query, is_query).tolist():
        if query not in matches and _is_near_duplicate_pair(images[query], images[neighbor]):
            matches[query] = images[neighbor]
    return matches


def group_near_duplicates(images: Sequence[SearchImage]) -> Groups:
    """Group the `images` that are near-duplicates, directly or through a chain of others."""
    from scipy.cluster.hierarchy import DisjointSet  # Importing it takes 0.3 seconds.

    neighbor_index = _NeighborIndex(images)
    components = DisjointSet(range(len(images)))
    labels = np.arange(len(images))
    edges = []
    compared_pairs = set()
    is_query = np.ones(len(images), bool)
    while is_query.any():
        pairs = neighbor_index.find_pairs(is_query, labels)
        for first, second in np.sort(pairs, 1).tolist():
            if components.connected(first, second) or (first, second) in compared_pairs:
                continue
            compared_pairs.add((first, second))
            if _is_near_duplicate_pair(images[first], images[second]):
                components.merge(first, second)
                edges.append((first, second))
        labels = np.array([components[index] for index in range(len(images))])
        # An image whose neighbors have all joined its group may have further near-duplicates.
        joined_queries = pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]], 0]
        is_query = np.bincount(joined_queries, minlength=len(images)) == NEIGHBOR_COUNT
    return Groups(labels, edges)
