"""The labels of one split, stored as one array for each attribute of the objects."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import InputError, format_suggestion
from ..image.pixel_range import PixelRange
from .boxes import xywh_to_xyxy
from .class_names import find_unmatched_class_names, match_class_indices
from .rle import PanopticSegment

OVERHANG_TOLERANCE = 0.1  # In pixels, because exporters round x and width separately.
_OBJECT_COLUMNS = ("image_indices", "labels", "xywh_boxes", "areas", "crowd", "ignored", "masks")


class MaskMode(Enum):
    """Whether a reader loads the objects' masks."""

    SKIP = auto()
    OPTIONAL = auto()  # They are loaded only if every object has one.
    REQUIRED = auto()  # An object without one is an error.

    @classmethod
    def from_required(cls, is_required: bool) -> "MaskMode":
        return cls.REQUIRED if is_required else cls.SKIP


class ImageRecord(NamedTuple):
    """One image of a split. The fields with defaults are set when its file is found and validated."""

    id: int | str
    file_name: str
    size: tuple[int, int] | None  # Height and width, in the orientation of the boxes.
    path: str | None = None
    applied_orientation: int = 1  # The EXIF orientation that the reader applied to its labels.
    content_hash: str | None = None
    pixel_range: PixelRange | None = None
    split_key: str | None = None  # Replaces `file_name` in the selection of validation images.
    near_duplicate_of: str | None = None  # The path of a training image that it nearly equals.


class GroundTruth(NamedTuple):
    """One image's objects."""

    xywh_boxes: np.ndarray  # (n, 4) in pixels.
    labels: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    masks: list[Any] | None
    size: tuple[int, int] | None  # The image's height and width.
    is_repaired: bool  # Whether `Annotations.repair_boxes` changed or dropped any of its boxes.
    ignored: np.ndarray | bool = False  # Objects that are excluded from training and evaluation.
    applied_orientation: int = 1  # As in `ImageRecord`.
    is_near_duplicate: bool = False  # Of a training image.

    @property
    def xyxy_boxes(self) -> np.ndarray:
        return xywh_to_xyxy(self.xywh_boxes)

    def select_by_index(self, indices: np.ndarray) -> Self:
        return self._replace(
            xywh_boxes=self.xywh_boxes[indices],
            labels=self.labels[indices],
            areas=self.areas[indices],
            crowd=self.crowd[indices],
            masks=self.masks and [self.masks[index] for index in indices],
            ignored=np.broadcast_to(self.ignored, len(self.labels))[indices],
        )


@dataclass(frozen=True)
class Annotations:
    """The images and objects of one split. Objects are sorted by image, and images by id.

    Boxes stay in COCO's xywh, because `(x + w) - x` can differ from `w` in floating point. That
    would move an IoU or an area across a threshold, so that AP would differ from pycocotools'. It
    would also change written labels, and the data hashes in leaderboard.json.
    """

    path: Path
    classes: list[str]
    category_labels: dict[int | str, int]  # The label of each category id in the file.
    placeholders: set[str]  # Background and parent categories that have no objects.
    stuff: set[str]  # Panoptic classes that have no instances.
    images: list[ImageRecord]
    image_indices: np.ndarray  # Each object's index in `images`.
    labels: np.ndarray
    xywh_boxes: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    ignored: np.ndarray
    masks: np.ndarray | None  # One segmentation for each object, depending on the `MaskMode`.
    repairs: Counter[str] = field(default_factory=Counter)  # Commands print its keys as JSON keys.
    repaired_images: frozenset[int | str] = frozenset()  # Image ids.
    copies: tuple[ImageRecord, ...] = ()  # Excluded duplicates of images that are read.

    @cached_property
    def _object_offsets(self) -> np.ndarray:
        """The index of each image's first object, followed by the object count."""
        return np.searchsorted(self.image_indices, np.arange(len(self.images) + 1))

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # It is immutable, and mmengine copies any config that holds it.

    def get_object_slice(self, image_index: int) -> slice:
        return slice(*self._object_offsets[image_index : image_index + 2])

    def get_ground_truth(self, image_index: int) -> GroundTruth:
        image = self.images[image_index]
        objects = self.get_object_slice(image_index)
        return GroundTruth(
            xywh_boxes=self.xywh_boxes[objects],
            labels=self.labels[objects],
            areas=self.areas[objects],
            crowd=self.crowd[objects],
            masks=None if self.masks is None else list(self.masks[objects]),
            size=image.size,
            is_repaired=image.id in self.repaired_images,
            ignored=self.ignored[objects],
            applied_orientation=image.applied_orientation,
            is_near_duplicate=image.near_duplicate_of is not None,
        )

    @property
    def is_panoptic(self) -> bool:
        if self.masks is None or not len(self.masks):
            return False
        return isinstance(self.masks[0], PanopticSegment)

    def count_objects_by_class(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def count_near_duplicates(self) -> int:
        """Return the number of images that are flagged as near-duplicates of training images."""
        return sum(image.near_duplicate_of is not None for image in self.images)

    def get_real_classes(self) -> list[str]:
        """Return `classes` without the placeholders."""
        return [name for name in self.classes if name not in self.placeholders]

    def get_category_ids(self) -> dict[int, int | str]:
        """Return the file's category id for each label."""
        return {label: category_id for category_id, label in self.category_labels.items()}

    def get_max_object_count(self) -> int:
        """Return the largest number of objects in one image."""
        return int(np.diff(self._object_offsets).max(initial=0))

    def collect_notes(self) -> list[str]:
        """Describe the properties of the labels that are valid, but may be unintended."""
        counts = {
            "images have no objects": int((np.diff(self._object_offsets) == 0).sum()),
            "boxes are crowds, which are not trained on without --crowds-as-objects": int(
                self.crowd.sum()
            ),
            "boxes are marked to be ignored, or as difficult": int(self.ignored.sum()),
        }
        classes = self.get_real_classes()
        object_counts = self.count_objects_by_class()
        spelling_counts = Counter(name.casefold() for name in classes)
        class_lists = {
            "placeholder categories left out": sorted(self.placeholders),
            "classes without objects": [name for name in classes if not object_counts[name]],
            "classes that differ only in case": [
                name for name in classes if spelling_counts[name.casefold()] > 1
            ],
        }
        notes = [f"{count} {text}" for text, count in counts.items() if count]
        notes += [f"{text}: {', '.join(names)}" for text, names in class_lists.items() if names]
        return notes

    def has_objects(self) -> bool:
        """Return whether any object is neither a crowd nor ignored."""
        return bool((~self.crowd & ~self.ignored).any())

    def explain_no_objects(self) -> str:
        """Return why `has_objects` is false, to append to a message. Without boxes, return ""."""
        if self.crowd.any():
            return (
                f" Its {self.crowd.sum()} boxes with iscrowd: 1 are crowds, as CVAT marks all brush "
                "masks. To read them as objects, pass --crowds-as-objects or crowds_as_objects=True."
            )
        return " All its boxes have the ignore or difficult flag." if len(self.labels) else ""

    def check_scorable(self) -> None:
        if not self.has_objects():
            raise InputError(
                f"{self.path} has no objects to score against.{self.explain_no_objects()}"
            )

    def find_unknown_classes(self, known_classes: Collection[str]) -> list[str]:
        """Return the classes that have objects, and match none of `known_classes`."""
        object_counts = self.count_objects_by_class()
        unmatched_classes = find_unmatched_class_names(self.classes, known_classes)
        return [name for name in unmatched_classes if object_counts[name]]

    def get_image_paths(self) -> list[str]:
        return [os.path.abspath(str(image.path)) for image in self.images]

    def get_content_hashes(self) -> set[str]:
        return {image.content_hash for image in self.images if image.content_hash}

    def compute_pixel_range(self) -> PixelRange | None:
        pixel_ranges = [image.pixel_range for image in self.images if image.pixel_range]
        return PixelRange.from_union(pixel_ranges)

    def clear_ignored_flags(self) -> Self:
        """Return the annotations as pycocotools evaluates them: it does not read `ignore`."""
        return replace(self, ignored=np.zeros_like(self.ignored))

    def clear_crowd_flags(self) -> Self:
        """Return the annotations with each crowd as an ordinary object."""
        return replace(self, crowd=np.zeros_like(self.crowd))

    def _select_objects(self, is_selected: np.ndarray, **changes: Any) -> Self:
        """Replace the fields in `changes`, and then filter every column by a boolean mask."""
        annotations = replace(self, **changes)
        selected_columns = {
            name: column[is_selected]
            for name in _OBJECT_COLUMNS
            if (column := getattr(annotations, name)) is not None
        }
        return replace(annotations, **selected_columns)

    def drop_stuff(self) -> Self:
        is_stuff = np.array([name in self.stuff for name in self.classes], bool)
        return self._select_objects(~is_stuff[self.labels]) if self.is_panoptic else self

    def select_images(self, is_selected: np.ndarray) -> Self:
        """Return the images in the boolean mask `is_selected`, with their objects."""
        images = [image for image, keep in zip(self.images, is_selected, strict=True) if keep]
        image_indices = (np.cumsum(is_selected) - 1)[self.image_indices]
        return self._select_objects(
            is_selected[self.image_indices], images=images, image_indices=image_indices
        )

    def exclude_images(self, content_hashes: Collection[str]) -> Self:
        excluded_hashes = set(content_hashes)
        is_selected = [image.content_hash not in excluded_hashes for image in self.images]
        return self.select_images(np.array(is_selected, bool))

    def drop_copies(self, is_copy: np.ndarray) -> Self:
        """Return the annotations with the images in the mask `is_copy` moved to `copies`."""
        copies = (self.images[index] for index in np.flatnonzero(is_copy))
        return replace(self.select_images(~is_copy), copies=(*self.copies, *copies))

    def remap_classes(self, classes: Sequence[str], ignored_classes: Sequence[str] = ()) -> Self:
        """Return the annotations with labels that index `classes`.

        Objects of `ignored_classes` are dropped. An object of any other class raises `InputError`.
        """
        class_set = set(classes)
        known_classes = [*classes, *(name for name in ignored_classes if name not in class_set)]
        class_indices = match_class_indices(self.classes, known_classes)
        for name, count in self.count_objects_by_class().items():
            if count and name not in class_indices:
                raise InputError(
                    f"{self.path} has {count} objects of class {name!r}, which is not among the "
                    f"{len(classes)} classes in use: {list(classes)}."
                    + format_suggestion(name, classes)
                )
        label_map = np.array([class_indices.get(name, -1) for name in self.classes])
        label_map[label_map >= len(classes)] = -1
        category_labels = {
            category_id: int(label_map[label])
            for category_id, label in self.category_labels.items()
            if label_map[label] >= 0
        }
        labels = label_map[self.labels]
        return self._select_objects(
            labels >= 0, classes=list(classes), category_labels=category_labels, labels=labels
        )

    def repair_boxes(self) -> Self:
        """Flip boxes with a negative size, clip boxes to their images, and drop empty boxes."""
        image_sizes = np.array([image.size or (np.inf, np.inf) for image in self.images], float)
        max_xy = image_sizes.reshape(-1, 2)[self.image_indices, ::-1]
        start = self.xywh_boxes[:, :2]
        end = start + self.xywh_boxes[:, 2:]
        top_left = np.minimum(start, end)
        bottom_right = np.maximum(start, end)
        is_inverted = (self.xywh_boxes[:, 2:] < 0).any(1)
        is_outside = (top_left < -OVERHANG_TOLERANCE).any(1)
        is_outside |= (bottom_right > max_xy + OVERHANG_TOLERANCE).any(1)
        self._check_box_format(max_xy, is_outside)

        top_left = top_left.clip(0, max_xy)
        bottom_right = bottom_right.clip(0, max_xy)
        is_empty = (bottom_right <= top_left).any(1)
        is_changed = is_inverted | is_outside
        clipped_boxes = np.hstack([top_left, bottom_right - top_left])
        xywh_boxes = np.where(is_changed[:, None], clipped_boxes, self.xywh_boxes)
        clipped_areas = np.minimum(abs(self.areas), xywh_boxes[:, 2] * xywh_boxes[:, 3])
        repairs = {
            "boxes with a negative size turned round": int((is_inverted & ~is_empty).sum()),
            "overhanging boxes clipped": int((is_outside & ~is_empty).sum()),
            "empty boxes dropped": int(is_empty.sum()),
        }
        repaired_indices = self.image_indices[is_changed | is_empty]
        return self._select_objects(
            ~is_empty,
            xywh_boxes=xywh_boxes,
            areas=np.where(is_changed, clipped_areas, self.areas),
            repairs=self.repairs + Counter(repairs),
            repaired_images=frozenset(self.images[index].id for index in repaired_indices),
        )

    def _check_box_format(self, max_xy: np.ndarray, is_outside: np.ndarray) -> None:
        """Reject boxes that appear to be normalized, xyxy, or to have x and y swapped.

        Args:
            max_xy: (n, 2) width and height of each box's image.
            is_outside: (n,) whether each box, read as xywh, extends outside its image.
        """
        xy = self.xywh_boxes[:, :2]
        wh = self.xywh_boxes[:, 2:]
        outside_count = is_outside.sum()
        expected = "A COCO bbox is x, y, width, height in pixels."
        if len(xy) and self.xywh_boxes.max() <= 1 and wh.any():
            raise InputError(f"{self.path}: every bbox value is between 0 and 1. {expected}")
        prefix = f"{self.path}: the boxes fit their images only"
        if outside_count >= 3 and ((xy < wh) & (wh <= max_xy + 1)).all():
            raise InputError(f"{prefix} as x1, y1, x2, y2. {expected}")
        if outside_count >= max(2, len(xy) / 4) and (outside_count > 2 or is_outside.all()):
            for box_sizes in (wh, wh[:, ::-1]):
                if (xy >= 0).all() and (xy[:, ::-1] + box_sizes <= max_xy + 1).all():
                    raise InputError(f"{prefix} with x and y swapped. {expected}")
