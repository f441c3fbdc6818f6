"""Selecting the images and frames that are most worth labeling: uncertain ones, and no two alike."""

import math
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np

from ..errors import format_count
from ..image.near_duplicates import THUMBNAIL_SHAPE, are_near_duplicates, make_thumbnail
from .file_predictor import FrameRequests
from .result import Result

MIN_SCORE_FRACTION = 0.5  # Of the threshold. Detections below that add no uncertainty.
_THUMBNAIL_BYTES = math.prod(THUMBNAIL_SHAPE)
_DESCRIPTOR_SIZE = (12, 18)  # width, height
_MAX_COMPARISON_COUNT = 32  # For each candidate, with the most similar selected images.


class _Candidate(NamedTuple):
    path: Path
    frame_index: int | None
    uncertainty: float


def compute_uncertainty(scores: np.ndarray, threshold: float) -> float:
    """Sum a weight over the detections, which is 1 for a score at `threshold`.

    It falls quadratically to 0 at a score of 1, and at `MIN_SCORE_FRACTION` times `threshold`.
    """
    closeness = np.interp(scores, [MIN_SCORE_FRACTION * threshold, threshold, 1], [0, 1, 0])
    return float(np.sum(closeness**2))


def _compute_descriptor(thumbnail: np.ndarray) -> np.ndarray:
    """Return a unit vector, so that the dot product of two is their correlation."""
    pixels = cv2.resize(thumbnail, _DESCRIPTOR_SIZE, interpolation=cv2.INTER_AREA).astype(
        np.float32
    )
    centered = (pixels - pixels.mean()).ravel()
    return centered / (np.linalg.norm(centered) + 1e-6)


def _are_alike(thumbnail: np.ndarray, other_thumbnail: np.ndarray) -> bool:
    """Also match equal blank images, which have no detail for `are_near_duplicates` to verify."""
    is_equal = np.array_equal(thumbnail, other_thumbnail)
    return is_equal or are_near_duplicates(thumbnail, other_thumbnail)


class CandidatePool:
    """Keeps each candidate's uncertainty in memory, and its thumbnail in a temporary file."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._candidates: list[_Candidate] = []

    def __enter__(self) -> Self:
        self._thumbnail_file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._thumbnail_file.close()

    def __len__(self) -> int:
        return len(self._candidates)

    def add_result(self, path: Path, result: Result) -> None:
        thumbnail = make_thumbnail(cv2.cvtColor(result.image, cv2.COLOR_RGB2BGR))
        self._thumbnail_file.write(thumbnail.tobytes())
        uncertainty = compute_uncertainty(result.scores, self._threshold)
        self._candidates.append(_Candidate(path, result.frame, uncertainty))

    def select_frames(self, max_count: int) -> FrameRequests:
        """Select `max_count` candidates, or all distinct ones if there are fewer, and report that."""
        selected_indices, duplicate_count = self._select_indices(max_count)
        print(
            f"Selected {len(selected_indices)} of {format_count(len(self), 'candidate')} by uncertainty, "
            f"and left out {format_count(duplicate_count, 'near-duplicate')}."
        )
        image_requests: dict[Path, None] = {}
        frame_requests = defaultdict(list)
        for index in sorted(selected_indices):
            path, frame_index, _ = self._candidates[index]
            if frame_index is None:
                image_requests[path] = None
            else:
                frame_requests[path].append(frame_index)
        return {**image_requests, **frame_requests}

    def _read_thumbnail(self, index: int) -> np.ndarray:
        self._thumbnail_file.seek(index * _THUMBNAIL_BYTES)
        content = self._thumbnail_file.read(_THUMBNAIL_BYTES)
        return np.frombuffer(content, np.uint8).reshape(THUMBNAIL_SHAPE)

    def _rank_candidates(self) -> np.ndarray:
        """Return the indices by descending uncertainty.

        Ties, such as images without detections, are spread over the inputs by the golden ratio.
        """
        uncertainties = np.array([candidate.uncertainty for candidate in self._candidates])
        tiebreakers = np.arange(len(self)) * 0.618034 % 1
        return np.lexsort([tiebreakers, -uncertainties])

    def _select_indices(self, max_count: int) -> tuple[list[int], int]:
        """Return the greedy selection, and the number of near-duplicates that it passed over."""
        selected_indices: list[int] = []
        descriptors = np.empty((min(max_count, len(self)), math.prod(_DESCRIPTOR_SIZE)), np.float32)
        duplicate_count = 0
        for index in self._rank_candidates().tolist():
            thumbnail = self._read_thumbnail(index)
            descriptor = _compute_descriptor(thumbnail)
            correlations = descriptors[: len(selected_indices)] @ descriptor
            nearest_rows = np.argsort(-correlations)[:_MAX_COMPARISON_COUNT]
            neighbors = (self._read_thumbnail(selected_indices[row]) for row in nearest_rows)
            if any(_are_alike(thumbnail, neighbor) for neighbor in neighbors):
                duplicate_count += 1
                continue
            descriptors[len(selected_indices)] = descriptor
            selected_indices.append(index)
            if len(selected_indices) == max_count:
                break
        return selected_indices, duplicate_count
