"""Approximate nearest neighbors of thumbnails, in a forest of random projection trees.

Only the images in one leaf are compared, so time and memory grow with the number of images, and not
with the number of pairs. Descriptors are integers in float32, so every processor finds equal sums.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from ...image.near_duplicates import INTERIOR, THUMBNAIL_EDGE
from ...structures.annotations import Annotations

NEIGHBOR_COUNT = 4

_DESCRIPTOR_EDGE = 11
_DESCRIPTOR_NORM = 2000  # Its square is below 2**24, up to which float32 holds every integer.
_LAYOUT_NORM = 350  # Equal layouts add 0.03 to a correlation.
# In radians for each image width and height. Boxes that are 10% of the image apart are unrelated.
_LAYOUT_FREQUENCIES = np.random.RandomState(0).normal(0, 20, (12, 2))
_MIN_CORRELATION = 0.82
_MAX_LEAF_SIZE = 1024
_TREE_COUNT = 8


def _scale_rows(rows: np.ndarray, norm: float) -> np.ndarray:
    """Scale each row to `norm`, and round it. A row of zeros stays zero."""
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows * (norm / np.maximum(norms, 1))).round().astype(np.float32)


def compute_luma_descriptors(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Return one row of coarse, standardized luma for each thumbnail. A uniform image's is zero."""
    size = (_DESCRIPTOR_EDGE, _DESCRIPTOR_EDGE)
    rows = np.empty((len(thumbnails), _DESCRIPTOR_EDGE**2), np.float32)
    for row, thumbnail in zip(rows, thumbnails, strict=True):
        luma = thumbnail[:THUMBNAIL_EDGE][INTERIOR].astype(np.float32)
        coarse = cv2.resize(luma, size, interpolation=cv2.INTER_AREA)
        # Unrelated photographs share their lowest frequencies, such as a bright sky at the top.
        row[:] = (coarse - 0.8 * cv2.GaussianBlur(coarse, (0, 0), 2)).ravel()
    return _scale_rows(rows - rows.mean(1, keepdims=True), _DESCRIPTOR_NORM)


def compute_layout_descriptors(annotations: Annotations) -> np.ndarray:
    """Return random Fourier features of each image's box centers, to append to its luma.

    They rank the frames of a fixed camera, whose luma may differ by less than its noise.
    """
    sizes = np.reshape([image.size for image in annotations.images], (-1, 2))
    boxes = annotations.xywh_boxes
    centers = (boxes[:, :2] + boxes[:, 2:] / 2) / sizes[annotations.image_indices, ::-1]
    features = np.zeros((len(sizes), len(_LAYOUT_FREQUENCIES)), complex)
    for column, frequency in zip(features.T, _LAYOUT_FREQUENCIES, strict=True):
        np.add.at(column, annotations.image_indices, np.exp(1j * (centers @ frequency)))
    features[~features.any(1)] = 1  # Images without objects have equal layouts.
    return _scale_rows(features.view(float), _LAYOUT_NORM)


def _iterate_leaves(descriptors: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Yield the indices in each leaf of a tree that splits at the median of a random projection."""
    random = np.random.RandomState(seed)  # Its sequence is equal in every version of NumPy.
    stack = [random.permutation(len(descriptors))]
    while stack:
        indices = stack.pop()
        if len(indices) <= _MAX_LEAF_SIZE:
            yield indices
            continue
        first, second = descriptors[random.choice(indices, 2)]
        order = np.argsort(descriptors[indices] @ (first - second), kind="stable")
        stack += np.array_split(indices[order], 2)


def _iterate_leaf_neighbors(
    descriptors: np.ndarray, queries: np.ndarray, leaf: np.ndarray, groups: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield (query, negated similarity, neighbor) rows for the nearest neighbors in `leaf`."""
    similarities = descriptors[queries] @ descriptors[leaf].T
    similarities[groups[queries, None] == groups[leaf]] = 0
    for _ in range(NEIGHBOR_COUNT):
        columns = similarities.argmax(1)
        best = similarities[np.arange(len(queries)), columns]
        is_similar = best >= _MIN_CORRELATION * _DESCRIPTOR_NORM**2
        yield np.stack([queries, -best.astype(int), leaf[columns]], 1)[is_similar]
        similarities[np.arange(len(queries)), columns] = 0
        similarities = similarities[is_similar]
        queries = queries[is_similar]


def find_neighbors(descriptors: np.ndarray, is_query: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (query, neighbor) index pairs, the most similar first.

    Each query has at most `NEIGHBOR_COUNT` neighbors, whose values in `groups` differ from its own.
    """
    tree_count = _TREE_COUNT if len(descriptors) > _MAX_LEAF_SIZE else 1
    row_blocks = [
        rows
        for seed in range(tree_count)
        for leaf in _iterate_leaves(descriptors, seed)
        for rows in _iterate_leaf_neighbors(descriptors, leaf[is_query[leaf]], leaf, groups)
    ]
    rows = np.unique(np.concatenate(row_blocks), axis=0)
    ranks = np.arange(len(rows)) - np.searchsorted(rows[:, 0], rows[:, 0])
    rows = rows[ranks < NEIGHBOR_COUNT]
    return rows[np.argsort(rows[:, 1], kind="stable")][:, [0, 2]]
