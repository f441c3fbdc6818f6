"""Pairing images with label files, and the types in which each format reports its files."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...structures.annotations import Annotations, MaskMode
from .duplicates import find_originals
from .file_index import FileIndex, get_stem
from .split_names import UNSPLIT, find_split

type Pairs = dict[str, str | None]  # Each image's label file. Without one, it may be background.

_YOLO_DIRECTORIES = {"images": "labels", "Images": "Labels"}
_IMAGE_DIRECTORY_NAMES = {"images", "jpegimages"}


@dataclass(eq=False)
class DiscoveredFiles:
    """The files that one format recognizes in a data directory.

    Attributes:
        format: The format's name in messages.
        sources: By split, the file or directory that messages name.
        get_pairs: Returns the pairs by split. It is lazy, because it must parse a COCO file.
        read_split: Reads the given pairs of a split, or with None all of them.
        has_file_per_image: False if one label file covers a split, as in COCO.
        listed_images: As in `ImageLists`.
        auxiliary_files: Image lists, class name files and panoptic masks.
        unmatched_labels: The label files without an image.
        duplicate_labels: The image of each label file that is not that image's first.
        excluded: The reason why each other file is not read.
        notes: As in `ImageLists`.
    """

    format: str
    sources: dict[str, Path]
    get_pairs: Callable[[], dict[str, Pairs]]
    read_split: Callable[[str, Pairs | None, MaskMode], Annotations]
    has_file_per_image: bool = True
    listed_images: Collection[str] = ()
    auxiliary_files: list[str] = field(default_factory=list)
    unmatched_labels: list[str] = field(default_factory=list)
    duplicate_labels: dict[str, str] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Candidate(NamedTuple):
    """One format's proposal to read an image into a split, with a label file or as background."""

    discovered: DiscoveredFiles
    split: str
    image: str
    label: str | None

    def describe_image(self) -> str:
        """Return the image's role in the `FileReport`."""
        role = "images" if self.split == UNSPLIT else f"{self.split} images"
        return role if self.label else f"{role} without a label file"


@dataclass
class ImageLists:
    """The content of a format's image lists, such as `train.txt` or the paths in `data.yaml`.

    Attributes:
        images: The images by split.
        sources: By split, the first list file that has images.
        listed_images: The images that an entry names, directly or as a directory that has no
            subdirectories of images.
        files: The list files that are read.
        unused_files: The list files that define no split.
        notes: Sentences about entries that do not exist.
    """

    images: dict[str, list[str]] = field(default_factory=dict)
    sources: dict[str, Path] = field(default_factory=dict)
    listed_images: set[str] = field(default_factory=set)
    files: list[str] = field(default_factory=list)
    unused_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_list(
        self, file: str, split: str, images: list[str], missing: Sequence[str] = ()
    ) -> None:
        """Record the entries of `file` for `split`. Only a test split may be entirely `missing`."""
        self.files.append(file)
        if images:
            self.images.setdefault(split, []).extend(images)
            self.sources.setdefault(split, Path(file))
        elif missing and split in ("train", "val"):
            raise InputError(
                f"{file} names {missing[0]} for its {split} split, and no image is there. "
                "Restore the images, or correct the path."
            )
        if missing:
            self.notes.append(
                f"Missing {len(missing)} that {file} names for its {split} split, such as {missing[0]}."
            )


def get_label_directories(image_directory: str) -> list[str]:
    """Return where YOLO's labels may be: with the last `images` as `labels`, or beside the images."""
    parts = image_directory.split(os.sep)
    for index in reversed(range(len(parts))):
        if parts[index] in _YOLO_DIRECTORIES:
            parts[index] = _YOLO_DIRECTORIES[parts[index]]
            return [os.sep.join(parts), image_directory]
    return [image_directory]


def narrow_by_directory(file_index: FileIndex, images: list[str]) -> list[str]:
    """Return the `images` of one stem that are in a conventional directory if any, without copies."""
    if len(images) < 2:
        return images

    def is_conventional(image: str) -> bool:
        names = map(str.lower, file_index.get_relative_parts(os.path.dirname(image)))
        return not _IMAGE_DIRECTORY_NAMES.isdisjoint(names)

    preferred_images = list(filter(is_conventional, images)) or images
    copies = find_originals(preferred_images)
    return [image for image in preferred_images if image not in copies]


def get_non_mask_images(file_index: FileIndex) -> list[str]:
    """Return the images except VOC's segmentation masks, which have the stems of their images."""

    @cache
    def is_mask_directory(directory: str) -> bool:
        return os.path.basename(directory).startswith("Segmentation")

    images = file_index.get_images()
    return [image for image in images if not is_mask_directory(os.path.dirname(image))]


def _make_directory_key(
    file_index: FileIndex, label_files: Iterable[str], images: Iterable[str]
) -> Callable[[str], frozenset[str]]:
    """Return a function from a directory to the names that decide which directories correspond.

    Those are its path components and split, if they occur among both `label_files` and `images`.
    So annotations/cam2 corresponds to images/cam2, and not to images/cam1.
    """

    @cache
    def get_names(directory: str) -> frozenset[str]:
        parts = file_index.get_relative_parts(directory)
        return frozenset([*parts, find_split(*parts)]) - {UNSPLIT}

    def collect_names(paths: Iterable[str]) -> set[str]:
        return set().union(*map(get_names, set(map(os.path.dirname, paths))))

    shared_names = collect_names(label_files) & collect_names(images)
    return cache(lambda directory: get_names(directory) & shared_names)


def match_images_by_stem(file_index: FileIndex, label_files: Sequence[str]) -> dict[str, list[str]]:
    """Return the images with each label file's stem: in its directory, or in a corresponding one."""
    images = get_non_mask_images(file_index)
    get_key = _make_directory_key(file_index, label_files, images)
    images_by_directory = defaultdict(list)
    images_by_key = defaultdict(list)
    for image in images:
        directory = os.path.dirname(image)
        stem = get_stem(image)
        images_by_directory[directory, stem].append(image)
        images_by_key[get_key(directory), stem].append(image)

    images_by_label = {}
    for label in label_files:
        directory = os.path.dirname(label)
        stem = get_stem(label)
        siblings = images_by_directory.get((directory, stem))
        matches = siblings or images_by_key.get((get_key(directory), stem), [])
        matches = narrow_by_directory(file_index, matches)
        if len(set(map(os.path.dirname, matches))) > 1:
            raise InputError(
                f"{label} needs one image with the stem {stem}, but matches {matches[:5]}. Move the "
                "others away."
            )
        images_by_label[label] = matches

    # Pair a remaining label file and image if no other has their stem, and their keys are nested.
    matched_images = {image for matches in images_by_label.values() for image in matches}
    unmatched_labels = [label for label in label_files if not images_by_label[label]]
    unmatched_by_stem = defaultdict(list)
    for path in [*unmatched_labels, *images]:
        if path not in matched_images:
            unmatched_by_stem[get_stem(path)].append(path)
    for label, image in (paths for paths in unmatched_by_stem.values() if len(paths) == 2):
        if label in images_by_label and image not in images_by_label:
            label_key = get_key(os.path.dirname(label))
            image_key = get_key(os.path.dirname(image))
            if label_key <= image_key or image_key <= label_key:
                images_by_label[label] = [image]
    return images_by_label


def pair_images_with_labels(
    images_by_label: Mapping[str, Sequence[str]],
) -> tuple[Pairs, list[str], dict[str, str]]:
    """Return the pairs, and the `unmatched_labels` and `duplicate_labels` of `DiscoveredFiles`."""
    pairs: Pairs = {}
    duplicate_labels = {}
    for label, images in images_by_label.items():
        for image in images:
            if pairs.setdefault(image, label) != label:
                duplicate_labels[label] = image
    unmatched_labels = [label for label, images in images_by_label.items() if not images]
    return pairs, unmatched_labels, duplicate_labels
