"""Assigning images to splits: by a format's image lists, and otherwise by directory."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ...errors import InputError
from .file_index import FileIndex
from .pairing import Pairs
from .split_names import NO_SPLIT, UNSPLIT, get_unambiguous_split, make_split_resolver


def _make_directory_resolver(file_index: FileIndex, pairs: Pairs) -> Callable[[str], str]:
    """Return a function from an image to the split of its label file's directory.

    The image's directory decides if it has no label file, or if no label directory names a split.
    """
    label_directories = {image: os.path.dirname(label) for image, label in pairs.items() if label}
    get_label_split = make_split_resolver(file_index, label_directories.values())
    get_image_split = make_split_resolver(file_index, map(os.path.dirname, label_directories))

    def get_split(image: str) -> str:
        if image in label_directories:
            return get_label_split(label_directories[image])
        return get_image_split(os.path.dirname(image))

    if set(map(get_label_split, set(label_directories.values()))) - {UNSPLIT}:
        return get_split
    with suppress(InputError):  # The labels are in no split, so an ambiguous name is a class's.
        split_by_image = {image: get_image_split(os.path.dirname(image)) for image in pairs}
        return split_by_image.__getitem__
    return lambda image: UNSPLIT


def _make_unlisted_resolver(
    file_index: FileIndex, listed_images: Iterable[str]
) -> Callable[[str], str]:
    """Return a function from an unlisted image to its split, for data with a training list.

    Only a directory that no list mentions can be a further split.
    """
    listed_directories = set(map(os.path.dirname, listed_images))

    @cache
    def get_split(directory: str) -> str:
        if directory in listed_directories:
            return NO_SPLIT
        return get_unambiguous_split(file_index.get_relative_parts(directory))

    return lambda image: get_split(os.path.dirname(image))


def assign_splits(
    file_index: FileIndex, pairs: Pairs, image_lists: Mapping[str, Sequence[str]] | None = None
) -> dict[str, Pairs]:
    """Group `pairs` by split. If there is a training split, images without one get `NO_SPLIT`.

    Args:
        file_index: It records the splits of listed images, which then apply to other formats too.
        pairs: The format's images and label files.
        image_lists: The format's listed images by split. Such a split gets no further images.
    """
    splits = {
        split: {image: pairs.get(image) for image in images}
        for split, images in (image_lists or {}).items()
    }
    for split, split_pairs in splits.items():
        file_index.listed_splits.update(dict.fromkeys(split_pairs, split))
    listed_splits = set(splits)
    listed_images = set().union(*splits.values())
    unlisted_pairs = {image: label for image, label in pairs.items() if image not in listed_images}
    if listed_splits & {"train", UNSPLIT}:
        get_split = _make_unlisted_resolver(file_index, listed_images)
    else:
        get_split = _make_directory_resolver(file_index, unlisted_pairs)
    for image, label in unlisted_pairs.items():
        split = file_index.listed_splits.get(image) or get_split(image)
        splits.setdefault(NO_SPLIT if split in listed_splits else split, {})[image] = label
    has_training_split = "train" in listed_splits or any(splits.get("train", {}).values())
    if has_training_split and UNSPLIT in splits:
        splits[NO_SPLIT] = splits.get(NO_SPLIT, {}) | splits.pop(UNSPLIT)
    return splits


def get_split_directories(splits: Mapping[str, Pairs]) -> dict[str, Path]:
    """Return the directory of each split's first label file, or else of its first image."""
    return {
        split: Path(next(filter(None, pairs.values()), None) or next(iter(pairs))).parent
        for split, pairs in splits.items()
        if pairs and split != NO_SPLIT
    }
