"""COCO: one JSON file for each split."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...structures.annotations import Annotations, MaskMode
from ...structures.polygons import as_segmentation
from ...structures.rle import as_json_rle
from ...text_files import read_json
from ..discovery.file_index import FileIndex
from ..discovery.image_paths import ImagePaths, attach_image_paths, find_image_paths
from ..discovery.label_comparison import are_objects_equal, get_image_objects
from ..discovery.pairing import DiscoveredFiles, Pairs
from ..discovery.split_names import NO_SPLIT, UNSPLIT, find_split, make_split_resolver
from .coco_records import parse_document
from .image_validation import validate_images

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "stuff_")


def read_annotations(path: Path, masks: MaskMode = MaskMode.SKIP) -> Annotations:
    """Read an annotation file, without finding or validating its images."""
    return parse_document(path, read_json(path), masks)


class CocoFile:
    """An annotation file with its images. It is parsed only once if `read` precedes `images`."""

    def __init__(self, path: Path, image_directory: Path | None = None) -> None:
        self.path = path
        self._image_directory = image_directory
        self._annotations: dict[MaskMode, Annotations] = {}

    def _get_annotations(self, masks: MaskMode) -> Annotations:
        if not self.path.is_file():
            raise InputError(f"The annotation file {self.path} does not exist.")
        if masks not in self._annotations:
            self._annotations[masks] = read_annotations(self.path, masks)
        return self._annotations[masks]

    @cached_property
    def _image_paths(self) -> ImagePaths:
        parsed_mode = next(iter(self._annotations), MaskMode.SKIP)
        return find_image_paths(self._get_annotations(parsed_mode), self._image_directory)

    def read(self, masks: MaskMode = MaskMode.SKIP) -> Annotations:
        return validate_images(attach_image_paths(self._get_annotations(masks), self._image_paths))

    @cached_property
    def images(self) -> list[str]:
        """The paths of the images that exist. An invalid file has none, and `read` raises its error."""
        try:
            paths = self._image_paths.paths
        except InputError:
            return []
        return [os.path.abspath(path) for path in paths if path]


def _mask_repeated_images(annotations: Annotations) -> np.ndarray:
    """Return which records repeat an earlier record's image file, with equal objects."""
    first_indices: dict[str, int] = {}
    is_repeated = np.zeros(len(annotations.images), bool)
    for index, path in enumerate(annotations.get_image_paths()):
        first_index = first_indices.setdefault(path, index)
        if first_index == index:
            continue
        is_repeated[index] = True
        first_objects = get_image_objects(annotations, first_index, compare_flags=True)
        objects = get_image_objects(annotations, index, compare_flags=True)
        if not are_objects_equal(first_objects, objects):
            raise InputError(
                f"The image {path} has two different sets of labels, under the image ids "
                f"{annotations.images[first_index].id} and {annotations.images[index].id} in "
                f"{annotations.path}. Delete the wrong image record and its annotations."
            )
    return is_repeated


def _is_panoptic(file: str) -> bool:
    return "panoptic" in os.path.basename(file)


def _is_near_root(file_index: FileIndex, file: str) -> bool:
    parts = file_index.get_relative_parts(os.path.dirname(file))
    return len(parts) < 2 or parts[1:] == ("annotations",)


def _group_by_split(file_index: FileIndex, files: list[str]) -> dict[str, list[str]]:
    """Group by file name, or else by directory. Files far from the root are other data sets."""
    splits_by_name = {
        file: find_split(os.path.basename(file))
        for file in files
        if _is_near_root(file_index, file)
    }
    unsplit_files = [file for file, split in splits_by_name.items() if split == UNSPLIT]
    get_directory_split = make_split_resolver(file_index, map(os.path.dirname, unsplit_files))
    files_by_split = defaultdict(list)
    for file in files:
        split = splits_by_name.get(file, NO_SPLIT)
        if split == UNSPLIT:
            split = get_directory_split(os.path.dirname(file))
        files_by_split[split].append(file)
    if "train" in files_by_split:
        files_by_split[NO_SPLIT] += files_by_split.pop(UNSPLIT, [])
    return files_by_split


def _build_discovered_files(
    file_index: FileIndex, files_by_split: Mapping[str, list[str]], excluded: dict[str, str]
) -> DiscoveredFiles:
    coco_files = {file: CocoFile(Path(file)) for files in files_by_split.values() for file in files}

    @cache
    def get_pairs() -> dict[str, Pairs]:
        return {
            split: {image: file for file in files for image in coco_files[file].images}
            for split, files in files_by_split.items()
        }

    def read_split(split: str, pairs: Pairs | None, masks: MaskMode) -> Annotations:
        annotations = coco_files[files_by_split[split][0]].read(masks)
        if pairs is None:
            return annotations
        is_copy = np.array([path not in pairs for path in annotations.get_image_paths()])
        return annotations.drop_copies(is_copy | _mask_repeated_images(annotations))

    sources = {
        split: Path(files[0]) for split, files in files_by_split.items() if split != NO_SPLIT
    }
    panoptic_pngs = [
        png
        for path in sources.values()
        if _is_panoptic(path.name)
        for png in file_index.find_images_under(str(path.with_suffix("")))
    ]
    return DiscoveredFiles(
        "COCO",
        sources,
        get_pairs,
        read_split,
        has_file_per_image=False,
        auxiliary_files=panoptic_pngs,
        unmatched_labels=list(coco_files),  # Until `get_pairs` finds their images.
        excluded=excluded,
    )


def discover_single_file(file_index: FileIndex, file: str) -> DiscoveredFiles:
    """Use a file that the user passed directly, as unsplit data."""
    return _build_discovered_files(file_index, {UNSPLIT: [file]}, {})


def discover_files(
    file_index: FileIndex, may_have_objects: Mapping[str, bool], panoptic: bool
) -> DiscoveredFiles:
    """Choose one annotation file for each split.

    Args:
        may_have_objects: For each COCO file in `file_index`, whether it may have annotations.
        panoptic: Whether to prefer panoptic files to instance files.
    """
    detection_files = [
        file
        for file in may_have_objects
        if not os.path.basename(file).startswith(_OTHER_TASK_PREFIXES)
    ]
    preferred_files = [file for file in detection_files if _is_panoptic(file) == panoptic]
    selected_files = preferred_files or detection_files
    excluded: dict[str, str] = {}
    for file in may_have_objects:
        if file not in selected_files:
            png_directory = os.path.splitext(file)[0]
            pngs = file_index.find_images_under(png_directory) if _is_panoptic(file) else []
            excluded |= dict.fromkeys([file, *pngs], "labels for another task")

    files_by_split = _group_by_split(file_index, selected_files)
    for file in list(files_by_split.get("test", ())):
        if not may_have_objects[file]:
            excluded[file] = "a test split without labels"
            files_by_split["test"].remove(file)
    for split, files in files_by_split.items():
        if len(files) > 1 and split != NO_SPLIT:
            raise InputError(
                f"{file_index.root} has several annotation files for '{split}': "
                f"{', '.join(files[:9])}. Pass one file as the data, pass each with its own "
                "--data, or set each dataloader's dataset.ann_file."
            )
    files_by_split = {split: files for split, files in files_by_split.items() if files}
    return _build_discovered_files(file_index, files_by_split, excluded)


def _to_object_record(annotations: Annotations, index: int) -> dict:
    record = {
        "id": index + 1,
        "image_id": int(annotations.image_indices[index]) + 1,
        "category_id": int(annotations.labels[index]) + 1,
        "bbox": annotations.xywh_boxes[index].tolist(),
        "area": float(annotations.areas[index]),
        "iscrowd": int(annotations.crowd[index]),
        "segmentation": [],  # Datumaro warns for each record without the key.
    }
    if annotations.ignored[index]:
        record["ignore"] = 1
    if annotations.masks is not None:
        mask = as_segmentation(annotations.masks[index])
        record["segmentation"] = as_json_rle(mask) if isinstance(mask, dict) else mask
    return record


def serialize_labels(
    annotations: Annotations, image_names: list[str], split: str
) -> dict[str, str]:
    """Return the annotation file's text by its relative path. The images are in images/."""
    named_images = zip(annotations.images, image_names, strict=True)
    document = {
        "info": {},  # pycocotools cannot load results for a file without it.
        "licenses": [],
        "images": [
            {"id": image_id, "file_name": name, "height": image.size[0], "width": image.size[1]}
            for image_id, (image, name) in enumerate(named_images, 1)
            if image.size
        ],
        "annotations": [
            _to_object_record(annotations, index) for index in range(len(annotations.labels))
        ],
        "categories": [
            {"id": category_id, "name": name}
            for category_id, name in enumerate(annotations.classes, 1)
            if name not in annotations.placeholders
        ],
    }
    # CVAT finds the file by this path.
    path = f"annotations/instances_{'default' if split == UNSPLIT else split}.json"
    return {path: json.dumps(document)}
