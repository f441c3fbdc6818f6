"""Writing annotations, with copies of their images, as a directory that reads back the same."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import PIL.Image

from ..errors import InputError
from ..files import is_hidden
from ..image.decode import read_image
from ..outputs import OutputType, atomic_write, check_output, write_text
from ..structures.annotations import Annotations
from ..structures.class_names import merge_class_names
from .discovery.file_index import is_image
from .discovery.split_names import SPLITS, UNSPLIT
from .formats import coco, labelme, yolo
from .formats.yolo_names import CLASSES_FILE

_MAX_STEM_BYTES = 240  # A file name has at most 255, with its number and suffix.
_DATASET_YAML = "data.yaml"


class _Writer(NamedTuple):
    # From the annotations, the image file names and the split, to each label file's text by path.
    serialize_labels: Callable[[Annotations, list[str], str], dict[str, str]]
    image_directory: str
    supports_flags: bool = False  # For crowds and ignored objects.


WRITERS = {
    "coco": _Writer(coco.serialize_labels, "images", supports_flags=True),
    "yolo": _Writer(yolo.serialize_labels, "images"),
    "labelme": _Writer(labelme.serialize_labels, ""),
}


def _sanitize_stem(stem: str, max_bytes: int) -> str:
    """Return a stem that is not hidden or too long, and has no backslash, which tools split at."""
    content = os.fsencode(stem.replace("\\", "_").lstrip("._" if is_hidden(stem) else ""))
    return content[:max_bytes].decode(errors="ignore") or "image"


def make_unique_stems(paths: Iterable[Path], max_bytes: int = _MAX_STEM_BYTES) -> list[str]:
    """Return the stem of each path, shortened to `max_bytes`, and numbered if it is a repeat."""
    stems = []
    counters = {"classes": count(2)}  # By casefolded stem. YOLO reserves classes.txt.
    for path in paths:
        stem = base_stem = _sanitize_stem(path.stem, max_bytes)
        while stem.casefold() in counters:
            stem = f"{base_stem}_{next(counters[base_stem.casefold()])}"
        counters[stem.casefold()] = count(2)
        stems.append(stem)
    return stems


def _make_image_names(annotations: Annotations) -> list[str]:
    """Return file names for one directory. The stems are unique, because they name label files."""
    paths = [Path(str(image.path)) for image in annotations.images]
    suffixes = [path.suffix if is_image(path.name) else ".png" for path in paths]
    return [stem + suffix for stem, suffix in zip(make_unique_stems(paths), suffixes, strict=True)]


def _move_image(source: str, destination: Path) -> None:
    check_output(destination, OutputType.NEW_FILE)
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, destination)


def _copy_image(source: str, destination: Path) -> None:
    with atomic_write(destination, OutputType.NEW_FILE) as temporary_path:
        if is_image(source):
            shutil.copyfile(source, temporary_path)
        else:  # It is embedded in a LabelMe file.
            PIL.Image.fromarray(read_image(source)[..., ::-1]).save(temporary_path, "PNG")


def plan_writes(
    splits: Annotations | Mapping[str, Annotations],
    output_directory: Path,
    format: str,
    staging_directory: Path | None = None,
) -> dict[Path, Callable[[], None]]:
    """Return the function that writes each file, in an order in which every prefix is valid.

    Labels precede their images, so no image lacks its labels. YOLO's class names follow the labels,
    so a directory that has its images already is rejected until every label is there.
    The images in `staging_directory` are moved instead of copied. The other arguments are those of
    `write_data`.
    """
    splits = {UNSPLIT: splits} if isinstance(splits, Annotations) else splits
    if format not in WRITERS:
        raise InputError(f"format must be one of {list(WRITERS)}, not {format!r}.")
    if set(splits) != {UNSPLIT} and not set(splits) <= set(SPLITS):
        raise InputError(f"The keys of splits must be among {list(SPLITS)}, not {list(splits)}.")
    writer = WRITERS[format]
    classes = merge_class_names(annotations.get_real_classes() for annotations in splits.values())
    texts = {}
    if format == "yolo":
        texts[output_directory / _DATASET_YAML] = yolo.serialize_dataset_yaml(classes, splits)
    image_sources = {}
    for split, annotations in splits.items():
        if not writer.supports_flags and (annotations.crowd | annotations.ignored).any():
            raise InputError(
                f"{annotations.path} has crowds or ignored objects, which format={format!r} cannot "
                "store. Use format='coco'."
            )
        split_directory = output_directory if split == UNSPLIT else output_directory / split
        image_names = _make_image_names(annotations)
        label_texts = writer.serialize_labels(
            annotations.remap_classes(classes), image_names, split
        )
        texts |= {split_directory / name: text for name, text in label_texts.items()}
        for name, image in zip(image_names, annotations.images, strict=True):
            path = split_directory / writer.image_directory / name
            if not (path.exists() and path.samefile(str(image.path))):
                image_sources[path] = str(image.path)
    writes: dict[Path, Callable[[], None]] = {}
    for path in sorted(texts, key=lambda path: path.name in (CLASSES_FILE, _DATASET_YAML)):
        writes[path] = partial(write_text, path, texts[path], OutputType.NEW_FILE)
    for path, source in image_sources.items():
        is_staged = Path(source).parent == staging_directory
        writes[path] = partial(_move_image if is_staged else _copy_image, source, path)
    return writes


def write_data(
    splits: Annotations | Mapping[str, Annotations], output_directory: Path, format: str
) -> None:
    """Write a dataset's labels and copies of its images. No file is replaced.

    Args:
        splits: Validated annotations: one set, or one for each of "train", "val" and "test".
        output_directory: The dataset's root. Each named split gets a subdirectory.
        format: "coco", "yolo" or "labelme". The last two store either a box or a mask, so there
            the box of an object with a mask is the mask's bounding box.
    """
    writes = plan_writes(splits, output_directory, format)
    for path in writes:
        check_output(path, OutputType.NEW_FILE)
    for write_file in writes.values():
        write_file()
