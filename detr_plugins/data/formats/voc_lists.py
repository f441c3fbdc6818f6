"""Pascal VOC's lists of each split's images, in ImageSets/Main."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from ...errors import InputError
from ...text_files import read_lines, read_text_prefix
from ..discovery.file_index import FileIndex, get_stem, is_image, iterate_ancestors
from ..discovery.pairing import ImageLists, Pairs, get_non_mask_images, narrow_by_directory
from ..discovery.split_names import UNSPLIT, find_split, parse_split_name

# The keys are a data set's root (or None), and a trailing part of an image's path without suffix.
type ImageIndex = dict[tuple[str | None, str], list[str]]

_LIST_DIRECTORY = f"{os.sep}imagesets{os.sep}main"


def _get_list_splits(files: Sequence[str]) -> dict[str, str]:
    """Return the split of each file in one ImageSets/Main that has one. CLASS_train.txt has none."""
    splits = {file: parse_split_name(get_stem(file)) for file in files}
    trainval_files = [file for file in files if get_stem(file).lower() == "trainval"]
    if trainval_files and "train" not in splits.values():
        # trainval.txt is then the training split, and includes the images of val.txt.
        splits = {file: split for file, split in splits.items() if split != "val"}
        splits |= dict.fromkeys(trainval_files, "train")
    if set(splits.values()) == {UNSPLIT}:
        splits = {
            file: find_split(get_stem(file))
            for file in files
            if not re.search(r"\s-1\s", read_text_prefix(file))  # Only per-class lists have -1.
        }
    return {
        file: split
        for file, split in splits.items()
        if split != UNSPLIT or get_stem(file) == "default"  # CVAT's list of all images of a task.
    }


def _build_image_index(file_index: FileIndex, roots: set[str]) -> ImageIndex:
    @cache
    def find_root(directory: str) -> str | None:
        return next((path for path in iterate_ancestors(directory) if path in roots), None)

    get_relative_parts = cache(file_index.get_relative_parts)
    image_index = defaultdict(list)
    for image in get_non_mask_images(file_index):
        directory = os.path.dirname(image)
        root = find_root(directory)
        name = get_stem(image)
        image_index[root, name].append(image)
        for part in reversed(get_relative_parts(directory)):
            name = f"{part}/{name}"
            image_index[root, name].append(image)
    return image_index


def _find_images(entry: str, root: str, image_index: ImageIndex) -> list[str]:
    """Return the images that a list's `entry` matches: under `root`, or else under no root."""
    path = entry.replace("\\", "/").removeprefix("./")
    names = [path, os.path.splitext(path)[0]] if is_image(path) else [path]
    keys = [(image_root, name) for image_root in (root, None) for name in names]
    return next(filter(None, map(image_index.get, keys)), [])


def read_image_lists(file_index: FileIndex, pairs: Pairs) -> ImageLists:
    """Read every ImageSets directory. Each applies to the images under its parent directory."""
    files_by_root = defaultdict(list)
    for file in file_index.get_files(".txt"):
        directory = os.path.dirname(file)
        if directory.lower().endswith(_LIST_DIRECTORY):
            files_by_root[directory[: -len(_LIST_DIRECTORY)]].append(file)
    image_index = _build_image_index(file_index, set(files_by_root)) if files_by_root else {}
    lists = ImageLists()
    for root, files in files_by_root.items():
        splits = _get_list_splits(files)
        lists.unused_files += [file for file in files if file not in splits]
        for file, split in splits.items():
            images = []
            missing_entries = []
            for entry in filter(None, map(str.strip, read_lines(file))):
                candidates = _find_images(entry, root, image_index)
                labeled_images = [image for image in candidates if image in pairs]
                matches = labeled_images or narrow_by_directory(file_index, candidates)[:1]
                if len({pairs.get(image) for image in matches}) > 1:
                    raise InputError(f"{file} lists {entry}, which could be any of {matches[:5]}.")
                images += matches
                if not matches:
                    missing_entries.append(entry)
            lists.listed_images.update(images)
            lists.add_list(file, split, images, missing_entries)
    return lists
