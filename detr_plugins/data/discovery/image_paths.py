"""Resolving the `file_name` of a COCO file's images in the common directory layouts."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...files import is_hidden
from ...structures.annotations import Annotations
from .duplicates import find_originals

_MAX_SAMPLE_SIZE = 20  # The number of images that rank the search directories.


class ImagePaths(NamedTuple):
    paths: list[str | None]  # One for each image record, and None if the file is missing.
    directories: list[str]  # Those that were searched, in that order.


class NoImagesError(InputError):
    """None of an annotation file's images exists."""


def iterate_path_variants(file_name: str) -> Iterator[str]:
    """Yield `file_name`, then ever shorter suffixes of it: tools record paths on their servers."""
    parts = file_name.split("/")
    for start in range(len(parts)):
        path = "/".join(parts[start:])
        yield path
        # Readers take a backslash for a separator, but a POSIX file name may contain one.
        if "/" in path:
            yield path.replace("/", "\\")
        if not path.isascii():  # macOS stores file names in decomposed form.
            yield from (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))


def _find_image(file_name: str, directories: Sequence[str]) -> str | None:
    paths = (
        os.path.join(directory, variant)
        for variant in iterate_path_variants(file_name)
        for directory in directories
    )
    return next(filter(os.path.isfile, paths), None)


def _find_conventional_directories(annotation_file: Path) -> list[Path]:
    parent = annotation_file.parent
    split = annotation_file.stem.rpartition("_")[2]  # instances_train2017 -> train2017
    bases = [parent, parent.parent] if parent.name.lower().startswith("annotation") else [parent]
    names = [split, f"images/{split}", f"{split}/images", "images", "", "data", "JPEGImages"]
    directories = [base / name for base in bases for name in names]
    directories += [parent.parent / "images" / parent.name, parent.parent / "images"]
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


def _find_sibling_directories(annotation_file: Path, file_names: Sequence[str]) -> list[str]:
    """Return every directory beside `annotation_file`. Raise if one of `file_names` is ambiguous."""
    directories = [
        str(path)
        for path in sorted(annotation_file.parent.iterdir())
        if path.is_dir() and not is_hidden(path.name)
    ]
    for file_name in file_names:
        directory_by_path = {
            path: directory
            for directory in directories
            if (path := _find_image(file_name, [directory]))
        }
        copies = find_originals(directory_by_path)
        matches = [directory for path, directory in directory_by_path.items() if path not in copies]
        if len(matches) > 1:
            raise InputError(
                f"{annotation_file}: {file_name} is in both {matches[0]} and {matches[1]}. Rename "
                "the correct directory to images."
            )
    return directories


def find_image_paths(annotations: Annotations, image_directory: Path | None = None) -> ImagePaths:
    """Search for each image in `image_directory`, or by default near the annotation file."""
    images = annotations.images
    if image_directory:
        directories = [str(image_directory)]
    else:
        directories = list(map(str, _find_conventional_directories(annotations.path)))
    sample_names = [image.file_name for image in images[:: len(images) // _MAX_SAMPLE_SIZE + 1]]
    if image_directory is None and not any(_find_image(name, directories) for name in sample_names):
        directories += _find_sibling_directories(annotations.path, sample_names)

    def count_missing(directory: str) -> int:
        return sum(_find_image(name, [directory]) is None for name in sample_names)

    directories.sort(key=count_missing)
    return ImagePaths([_find_image(image.file_name, directories) for image in images], directories)


def attach_image_paths(
    annotations: Annotations, image_paths: ImagePaths | None = None
) -> Annotations:
    """Return `annotations` with each image's `path`. Raise if one is missing or has two names."""
    paths, directories = image_paths or find_image_paths(annotations)
    images = [
        image._replace(path=path) for image, path in zip(annotations.images, paths, strict=True)
    ]
    if missing := [image for image in images if image.path is None]:
        error_type = NoImagesError if len(missing) == len(images) else InputError
        raise error_type(
            f"{annotations.path}: {len(missing)} of {len(images)} images are missing, the first being "
            f"{missing[0].file_name} (id {missing[0].id}). Searched {', '.join(directories[:10])}."
        )
    name_by_path: dict[str | None, str] = {}
    for image in images:
        first_name = name_by_path.setdefault(image.path, image.file_name)
        if first_name != image.file_name:
            raise InputError(
                f"{annotations.path}: the file_name values {first_name} and {image.file_name} both "
                f"resolve to {image.path}."
            )
    return replace(annotations, images=images)
