"""Pascal VOC: one XML file for each image."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from ...errors import InputError
from ...image.exif import Size, orient_size
from ...structures.annotations import Annotations, MaskMode
from ...structures.class_names import as_class_name
from ...text_files import disable_gc, read_text_prefix
from ..discovery.file_index import FileIndex, get_stem
from ..discovery.pairing import (
    DiscoveredFiles,
    Pairs,
    match_images_by_stem,
    pair_images_with_labels,
)
from ..discovery.split_assignment import assign_splits, get_split_directories
from ..discovery.split_names import NO_SPLIT, UNSPLIT
from .per_image import LabeledImage, Shape, build_annotations, probe_images
from .voc_lists import read_image_lists


class _SizeMismatch(NamedTuple):
    file: str
    shapes: list[Shape]
    stated_size: Size
    image_size: Size

    @property
    def has_equal_aspect_ratios(self) -> bool:
        stated_height, stated_width = self.stated_size
        height, width = self.image_size
        return math.isclose(stated_height * width, stated_width * height, rel_tol=0.02)


def _parse_number(parent: Element | None, parent_name: str, tag: str) -> float:
    text = "" if parent is None else (parent.findtext(tag) or "").strip()
    if not text or not math.isfinite(float(text)):
        raise ValueError(f"{parent_name}/{tag} is missing or not finite")
    return float(text)


def _parse_object(element: Element) -> Shape:
    """Read only direct children, because a <part> has a name and a box too, but is no object."""
    bndbox = element.find("bndbox")
    left, top, right, bottom = (
        _parse_number(bndbox, "bndbox", tag) for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    degrees = 0.0
    for attributes in element.findall("attributes"):  # CVAT writes these.
        for attribute in attributes:
            if attribute.findtext("name") == "rotation":
                degrees = _parse_number(attribute, "rotation", "value")
    name = as_class_name(element.findtext("name") or "")
    return Shape(name, (left, top, right - left, bottom - top), None, is_difficult, degrees)


def _parse_image_size(root: Element) -> Size | None:
    try:
        height = int(_parse_number(root.find("size"), "size", "height"))
        width = int(_parse_number(root.find("size"), "size", "width"))
    except ValueError:
        return None
    return (height, width) if min(height, width) > 0 else None


def _parse_file(file: str) -> tuple[list[Shape], Size | None]:
    """Return the file's objects, and the image size that it states."""
    try:
        root = ElementTree.parse(file).getroot()
    except DefusedXmlException as error:
        raise InputError(f"{file} declares XML entities, which are not supported.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{file} is not valid XML: {error}.") from error
    shapes = []
    for object_number, element in enumerate(root.findall("object"), 1):
        try:
            shapes.append(_parse_object(element))
        except ValueError as error:
            raise InputError(f"{file}, object {object_number}: {error}.") from error
    return shapes, _parse_image_size(root)


def _has_zero_based_coordinates(shape: Shape) -> bool:
    """Detect a 0 or a fraction, which VOC's one-based, inclusive pixel indices cannot have."""
    return min(shape.xywh_box[:2]) < 1 or any(value % 1 for value in shape.xywh_box)


def _to_zero_based(shape: Shape) -> Shape:
    x, y, width, height = shape.xywh_box
    return shape._replace(xywh_box=(x - 1, y - 1, width + 1, height + 1))


def _are_boxes_inside(shapes: Sequence[Shape], size: Size) -> bool:
    boxes = (shape.xywh_box for shape in shapes)
    return all(x + w <= size[1] + 1 and y + h <= size[0] + 1 for x, y, w, h in boxes)


def _check_not_resized(
    mismatches: Sequence[_SizeMismatch], file_count: int, is_only_file: bool
) -> None:
    """Reject images that were resized after labeling.

    A wrong stated size is accepted if it is an outlier, or if boxes that exceed it disprove it.

    Args:
        file_count: The number of label files in the split.
        is_only_file: Whether the whole data set has one label file.
    """
    disproved_sizes = {
        mismatch.stated_size
        for mismatch in mismatches
        if not _are_boxes_inside(mismatch.shapes, mismatch.stated_size)
    }

    def is_suspect(mismatch: _SizeMismatch) -> bool:
        _, shapes, stated_size, image_size = mismatch
        is_harmless = stated_size in disproved_sizes and _are_boxes_inside(shapes, image_size)
        return bool(shapes) and not is_harmless

    suspects = list(filter(is_suspect, mismatches))
    rescaled = [mismatch for mismatch in suspects if mismatch.has_equal_aspect_ratios]
    is_majority = 2 * len(suspects) > file_count and (len(suspects) > 1 or is_only_file)
    if len(rescaled) > 1 or is_majority:
        file, _, stated_size, image_size = (rescaled or suspects)[0]
        raise InputError(
            f"{file} says {stated_size[1]}×{stated_size[0]}, but its image is "
            f"{image_size[1]}×{image_size[0]}. Files with a wrong size: {len(suspects)}. Were the "
            "images resized after labeling? If the boxes are correct, fix the sizes or set them to 0."
        )


class _SplitReader:
    """Caches the parsed files, because all splits together decide the origin of the coordinates."""

    def __init__(self, pairs_by_split: dict[str, Pairs], sources: dict[str, Path]) -> None:
        self._pairs_by_split = pairs_by_split
        self._sources = sources
        self._parse_file = cache(_parse_file)
        self._files = [
            file
            for split, pairs in pairs_by_split.items()
            for file in pairs.values()
            if file and split != NO_SPLIT
        ]

    def _iterate_shapes(self) -> Iterator[Shape]:
        for file in self._files:
            with suppress(InputError):  # An invalid file fails only the split that it is in.
                shapes, _ = self._parse_file(file)
                yield from shapes

    @cached_property
    def _is_zero_based(self) -> bool:
        return any(map(_has_zero_based_coordinates, self._iterate_shapes()))

    @disable_gc()
    def read_split(self, split: str, pairs: Pairs | None, masks: MaskMode) -> Annotations:
        pairs = pairs or self._pairs_by_split[split]
        source = self._sources[split]
        image_infos = probe_images(source, list(pairs))
        images = []
        mismatches = []
        for (image_path, file), info in zip(pairs.items(), image_infos, strict=True):
            shapes, stated_size = self._parse_file(file) if file else ([], None)
            oriented_size = orient_size(info.size, info.orientation)
            if file and stated_size and stated_size not in (info.size, oriented_size):
                mismatches.append(_SizeMismatch(file, shapes, stated_size, oriented_size))
                stated_size = None
            if not self._is_zero_based:
                shapes = list(map(_to_zero_based, shapes))
            images.append(LabeledImage(image_path, info, shapes, stated_size, file))
        file_count = sum(map(bool, pairs.values()))
        _check_not_resized(mismatches, file_count, is_only_file=len(self._files) == 1)
        repairs = Counter({"stated sizes that are not their images' passed over": len(mismatches)})
        return build_annotations(source, images, masks, repairs=repairs)


def discover_files(file_index: FileIndex) -> DiscoveredFiles | None:
    """Pair the VOC files with images, or return None if there are none."""
    voc_files = []
    empty_files = []
    other_xml_by_stem = {}
    for file in filter(os.path.isfile, file_index.get_files(".xml")):
        if re.search(r"<annotation\b", read_text_prefix(file)):
            voc_files.append(file)
        elif os.path.getsize(file):
            other_xml_by_stem[get_stem(file)] = file
        else:
            empty_files.append(file)
    if not voc_files:
        return None

    matches = match_images_by_stem(file_index, voc_files)
    pairs, unmatched_labels, duplicate_labels = pair_images_with_labels(matches)
    lists = read_image_lists(file_index, pairs)
    for images in lists.images.values():
        for image in images:
            if image not in pairs and (file := other_xml_by_stem.get(get_stem(image), "")):
                raise InputError(f"{file} is not a VOC file. Fix it, or delete it.")
    pairs |= {image: None for image in lists.images.pop(UNSPLIT, ()) if image not in pairs}
    pairs_by_split = assign_splits(file_index, pairs, lists.images)
    sources = get_split_directories(pairs_by_split)
    sources |= {split: lists.sources[split] for split in lists.images}
    excluded = dict.fromkeys(empty_files, "empty XML files")
    excluded |= dict.fromkeys(lists.unused_files, "lists that are no split's own")
    return DiscoveredFiles(
        "VOC",
        sources,
        lambda: pairs_by_split,
        _SplitReader(pairs_by_split, sources).read_split,
        listed_images=lists.listed_images,
        auxiliary_files=lists.files,
        unmatched_labels=unmatched_labels,
        duplicate_labels=duplicate_labels,
        excluded=excluded,
        notes=lists.notes,
    )
