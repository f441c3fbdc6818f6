"""The file that records the labels that a model wrote, and finding those that are still unchanged."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import numpy as np

from ...errors import RECORD_ERRORS, InputError
from ...structures.annotations import Annotations
from ...text_files import read_lines
from .file_index import iterate_ancestors
from .label_comparison import ImageObjects, are_objects_equal, get_image_objects

PRELABEL_RECORD_NAME = "prelabels.jsonl"

_SEARCH_DEPTH = 3  # The record is beside the images, or above images/ or train/images/.
_RESTORE_HINT = "Restore the file, or delete it to allow validation on unchanged pre-labels."
_TOLERANCE_PIXELS = 1  # Some labeling tools round every box when they save a file.


def serialize_record(annotations: Annotations) -> str:
    """Return one line of JSON for each image, with its content hash and its objects."""
    lines = []
    for index, image in enumerate(annotations.images):
        ground_truth = annotations.get_ground_truth(index)
        entry = {
            "file_name": image.file_name,
            "content_hash": image.content_hash,
            "classes": [annotations.classes[label] for label in ground_truth.labels],
            "xyxy_boxes": ground_truth.xyxy_boxes.round(2).tolist(),
        }
        lines.append(json.dumps(entry) + "\n")
    return "".join(lines)


def find_record_files(image_paths: Iterable[str]) -> list[str]:
    """Return the record files that may list any of the absolute `image_paths`."""
    paths = {
        os.path.join(ancestor, PRELABEL_RECORD_NAME)
        for directory in set(map(os.path.dirname, image_paths))
        for ancestor in islice(iterate_ancestors(directory), _SEARCH_DEPTH)
    }
    return sorted(filter(os.path.isfile, paths))


def _read_records(paths: Iterable[str]) -> dict[str, list[tuple[list[str], np.ndarray]]]:
    """Return the class names and xyxy boxes of each entry, by content hash."""
    entries = defaultdict(list)
    for path in paths:
        lines = read_lines(path)
        if not lines:
            raise InputError(f"{path} is empty. {_RESTORE_HINT}")
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                entry = json.loads(line)
                names = list(map(str, entry["classes"]))
                xyxy_boxes = np.asarray_chkfinite(entry["xyxy_boxes"], float).reshape(len(names), 4)
                entries[entry["content_hash"]].append((names, xyxy_boxes))
            except (*RECORD_ERRORS, RecursionError) as error:
                raise InputError(
                    f"{path}, line {line_number} is not as `predict --labels` wrote it ({error!r}). "
                    + _RESTORE_HINT
                ) from error
    return entries


def find_unchanged_prelabels(annotations: Annotations) -> np.ndarray:
    """Return a boolean for each image: whether its classes and boxes are those that a model wrote.

    Masks are not compared, so that the result is equal for models with and without masks.
    """
    entries = _read_records(find_record_files(annotations.get_image_paths()))
    is_unchanged = np.zeros(len(annotations.images), bool)
    for index, image in enumerate(annotations.images):
        for names, xyxy_boxes in entries.get(str(image.content_hash), ()):
            objects = get_image_objects(annotations, index, compare_flags=False)
            recorded_objects = ImageObjects.from_boxes(objects.size, names, xyxy_boxes)
            is_unchanged[index] |= are_objects_equal(
                objects, recorded_objects, tolerance_pixels=_TOLERANCE_PIXELS
            )
    return is_unchanged
