"""The images of YOLO's splits, as a data set YAML or Darknet's list files specify them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...errors import InputError
from ...text_files import read_lines
from ..discovery.file_index import FileIndex, get_stem, is_image, is_within
from ..discovery.image_paths import iterate_path_variants
from ..discovery.pairing import ImageLists
from ..discovery.split_names import SPLITS, UNSPLIT, find_split, parse_split_name

_ROBOFLOW_PATH_PATTERN = re.compile(r"\.\./(\w+/images)/?")


def _find_existing_path(
    entries: Iterable[str], base_directories: Sequence[str], exists: Callable[[str], bool]
) -> str | None:
    """Return the first of `entries` that exists relative to one of `base_directories`."""
    paths = (os.path.join(base, entry) for entry in entries for base in base_directories)
    for path in paths:
        if exists(normalized_path := os.path.normpath(path)):
            return normalized_path
        if ".." in path and exists(path):  # `..` follows a symbolic link to a directory.
            return os.path.realpath(path)
    return None


def _iterate_entry_variants(entry: str, split: str) -> Iterator[str]:
    """Yield ever shorter suffixes of a path, also with each synonym of the split's name.

    If `entry` names `split`, so does every variant.
    """
    names_split = find_split(*entry.split("/")[-2:]) == split
    for variant in iterate_path_variants(entry):
        parts = variant.split("/")
        if variant.startswith("..") or (names_split and find_split(*parts[-2:]) != split):
            continue
        yield variant
        for synonym in (*SPLITS[split], *map(str.title, SPLITS[split])):
            yield "/".join(synonym if parse_split_name(part) == split else part for part in parts)


def _add_list_file(
    lists: ImageLists, file_index: FileIndex, file: str, split: str, base_directories: list[str]
) -> None:
    """Add a file of image paths. A path from another machine uses its longest existing suffix."""
    base_directories = list(dict.fromkeys([os.path.dirname(file), *base_directories]))
    images = []
    missing_entries = []
    for entry in filter(None, map(str.strip, read_lines(file))):
        variants = iterate_path_variants(entry.replace("\\", "/"))
        if image := _find_existing_path(variants, base_directories, file_index.has_file):
            images.append(image)
        else:
            missing_entries.append(entry)
    lists.listed_images.update(images)
    lists.add_list(file, split, images, missing_entries)


def _as_posix_path(value: Any) -> str:
    return str(value).replace("\\", "/").rstrip("/")


def _get_split_entries(file: str, document: dict[str, Any]) -> list[tuple[str, str]]:
    """Return pairs of split and path. Roboflow's ../train/images means train/images beside `file`."""
    directory = os.path.dirname(file)
    entries = [
        (parse_split_name(key), _as_posix_path(entry))
        for key, value in document.items()
        if parse_split_name(key) != UNSPLIT
        for entry in (value if isinstance(value, list) else [value])
    ]
    training_entries = [entry for split, entry in entries if split == "train"]
    if training_entries != ["../train/images"]:
        return entries
    if not os.path.isdir(os.path.join(directory, "train/images")):
        return entries
    if "roboflow" not in document and os.path.isdir(os.path.join(directory, "../train/images")):
        raise InputError(
            f"{file} names ../train/images, which exists, but is also how Roboflow means the "
            "train/images beside it. Remove the ../, or write the absolute path."
        )
    return [
        (split, entry.removeprefix("../") if _ROBOFLOW_PATH_PATTERN.fullmatch(entry) else entry)
        for split, entry in entries
    ]


def _get_base_directories(file: str, document: dict[str, Any]) -> list[str]:
    """Return the directory that the YAML's `path` specifies, if it exists, and the file's own."""
    directory = os.path.dirname(file)
    variants = iterate_path_variants(_as_posix_path(document.get("path", ".")))
    root = _find_existing_path(variants, [directory], os.path.isdir) or directory
    return list(dict.fromkeys([root, directory]))


def _resolve_entries(
    entries: Sequence[tuple[str, str]], base_directories: list[str]
) -> dict[str, str | None]:
    """Return each entry's existing path. Variants are tried only if the entry itself is missing."""
    exact_paths = {
        entry: _find_existing_path([entry], base_directories, os.path.exists)
        for _, entry in entries
    }
    paths = {
        entry: exact_paths[entry]
        or _find_existing_path(
            _iterate_entry_variants(entry, split), base_directories, os.path.exists
        )
        for split, entry in entries
    }
    existing_paths = {entry: path for entry, path in paths.items() if path}
    for entry, path in existing_paths.items():
        other_paths = (other for key, other in existing_paths.items() if key != entry)
        if not exact_paths[entry] and any(is_within(other, path) for other in other_paths):
            paths[entry] = None  # A variant must not include the images of another entry.
    return paths


def _merge_identical_splits(lists: ImageLists) -> None:
    """Read `val` equal to `train` as no validation split, because Ultralytics requires both keys."""
    training_images = lists.images.get("train")
    if training_images and lists.images.get("val") == training_images:
        other_splits = {
            split: images for split, images in lists.images.items() if images != training_images
        }
        lists.images = other_splits | {"train" if other_splits else UNSPLIT: training_images}


def read_yaml_lists(file_index: FileIndex, file: str, document: dict[str, Any]) -> ImageLists:
    """Return the splits of a data set YAML. An entry is a list file, an image or a directory."""
    base_directories = _get_base_directories(file, document)
    entries = _get_split_entries(file, document)
    paths = _resolve_entries(entries, base_directories)
    lists = ImageLists()
    for split in dict.fromkeys(split for split, _ in entries):
        images = []
        missing_images = []
        for entry in (entry for entry_split, entry in entries if entry_split == split):
            path = paths[entry]
            if path and os.path.isfile(path) and not is_image(path):
                _add_list_file(lists, file_index, path, split, base_directories)
            elif path and os.path.isfile(path):
                images.append(path)
                lists.listed_images.add(path)
            elif path and (directory_images := file_index.find_images_under(path)):
                images += directory_images
                if len(set(map(os.path.dirname, directory_images))) == 1:
                    lists.listed_images.update(directory_images)
            elif is_image(entry):
                missing_images.append(entry)
            elif not path or not (images or split in lists.images):
                lists.add_list(file, split, [], [entry])
        lists.add_list(file, split, images, missing_images)
    _merge_identical_splits(lists)
    return lists


def add_darknet_lists(lists: ImageLists, file_index: FileIndex) -> None:
    """Add the root's train.txt, val.txt and so on, unless they label images with those stems."""
    for file in file_index.get_files(".txt"):
        if os.path.dirname(file) != file_index.root:
            continue
        split = parse_split_name(get_stem(file))
        if split == UNSPLIT:
            continue
        prefix = os.path.splitext(file)[0] + "."
        if not any(image.startswith(prefix) for image in file_index.get_images()):
            _add_list_file(lists, file_index, file, split, [])
