"""One image's detections."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
import PIL.Image

from ..optional import import_optional
from ..structures.boxes import xyxy_to_xywh
from ..structures.detections import ImageDetections
from ..structures.polygons import (
    as_one_polygon,
    encode_segment_masks,
    iterate_mask_crops,
    pair_labels_with_masks,
)
from ..structures.rle import as_json_rle, decode_mask_crop
from ..visualization.drawing import draw_boxes, format_captions

_MAX_CLASSES_IN_REPR = 8


def _as_row_index(index: Any) -> slice | np.ndarray:
    """Return `index` as NumPy should apply it, or raise `TypeError` where NumPy would misread it."""
    if isinstance(index, slice):
        return index
    is_tensor = hasattr(index, "numpy")
    array = index.numpy(force=True) if is_tensor else np.asarray(index)
    if array.dtype == bool and array.ndim == 0:
        raise TypeError(
            f"A Result cannot be indexed with the single boolean {index}. `names` is a list, so "
            'select a class with result[[name == "cat" for name in result.names]].'
        )
    if array.shape == (0,) and array.dtype != bool:
        return array.astype(int)
    # torch interprets a uint8 tensor as a mask, and NumPy interprets it as indices.
    if array.dtype.kind not in "biu" or array.ndim > 1 or (is_tensor and array.dtype == np.uint8):
        raise TypeError(
            "A Result takes an integer, a slice, or one dimension of integers or booleans, "
            f"not {type(index).__name__} of {array.dtype} with shape {array.shape}."
        )
    return array


@dataclass(repr=False)
class Result:
    """One image's n detections, by descending score, in that image's pixels.

    `len(result)` is n. An index, a slice or a mask, as in `result[result.scores > 0.5]`, returns
    another `Result`.

    Attributes:
        image: (height, width, 3) uint8 RGB pixels, with the EXIF orientation applied.
        boxes: (n, 4) boxes as x1, y1, x2, y2.
        scores: (n,) scores from 0 to 1.
        labels: (n,) indices into the model's classes.
        names: The class name of each detection.
        run_lengths: Each detection's mask as a pycocotools RLE, if the model predicts masks.
        segments: A panoptic model's (height, width) map of label + 1000·instance, or -1 for void.
        path: The image's path, if it was read from a file.
        frame: The index of the frame or page, from 0, if the file has several.
    """

    image: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    names: list[str]
    run_lengths: list[dict] | None = None
    segments: np.ndarray | None = None
    path: str | None = None
    frame: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.size: tuple[int, int] = self.image.shape[0], self.image.shape[1]

    @classmethod
    def from_detections(
        cls, bgr: np.ndarray, detections: ImageDetections, classes: Sequence[str]
    ) -> Self:
        return cls.from_rgb(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), detections, classes)

    @classmethod
    def from_rgb(cls, rgb: np.ndarray, detections: ImageDetections, classes: Sequence[str]) -> Self:
        """Return a result whose `image` is `rgb` itself, and not a copy."""
        return cls(
            image=rgb,
            boxes=detections.boxes.astype(np.float32),
            scores=detections.scores,
            labels=detections.labels,
            names=[classes[label] for label in detections.labels.tolist()],
            run_lengths=None if detections.masks is None else list(detections.masks),
            segments=detections.segments,
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | Sequence[bool] | np.ndarray) -> Self:
        """Return the selected detections. They share this result's `image` and `segments`."""
        rows = np.atleast_1d(np.arange(len(self))[_as_row_index(index)])
        subset = copy(self)
        subset.boxes = self.boxes[rows]
        subset.scores = self.scores[rows]
        subset.labels = self.labels[rows]
        subset.names = [self.names[row] for row in rows]
        if self.run_lengths is not None:
            subset.run_lengths = [self.run_lengths[row] for row in rows]
        for cached_name in ("masks", "polygons"):
            vars(subset).pop(cached_name, None)
        return subset

    def release_image(self, read_bgr: Callable[[], np.ndarray]) -> None:
        """Free the pixels. `read_bgr` reloads them on the next access to `image`."""
        del self.image
        self._read_bgr = read_bgr

    def _get_rgb(self) -> np.ndarray:
        """Return the pixels, without caching those of a released image."""
        return self.image if "image" in vars(self) else self._read_bgr()[..., ::-1]

    def __getattr__(self, name: str) -> Any:
        if name != "image":
            return object.__getattribute__(self, name)
        self.image = self._get_rgb().copy()  # Cached, because the caller may modify it in place.
        return self.image

    @cached_property
    def masks(self) -> np.ndarray | None:
        """(n, height, width) booleans, if the model predicts masks."""
        if self.run_lengths is None:
            return None
        masks = np.zeros((len(self), *self.size), bool)
        for mask, crop in zip(masks, map(decode_mask_crop, self.run_lengths), strict=True):
            mask[crop.window] = crop.pixels
        return masks

    @cached_property
    def polygons(self) -> list[np.ndarray] | None:
        """For each mask, (vertices, 2) x and y that enclose exactly its pixels. None without masks."""
        if self.run_lengths is None:
            return None
        return [as_one_polygon(rle, self.size).astype(np.int32) for rle in self.run_lengths]

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, for that library's zones, annotators and trackers."""
        supervision = import_optional("supervision", "to_supervision()")
        masks = None
        if self.run_lengths:
            crops = list(map(decode_mask_crop, self.run_lengths))
            pixels = [crop.pixels if crop.pixels.size else np.zeros((1, 1), bool) for crop in crops]
            offsets = np.array([(crop.left, crop.top) for crop in crops])
            masks = supervision.CompactMask.from_crops(pixels, offsets, self.size)
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=masks,
            confidence=self.scores.copy(),
            class_id=self.labels.astype(int),
            data={"class_name": np.array(self.names, str)},
        )

    def records(self) -> list[dict]:
        """Return one dictionary for each detection, as in predictions.json, with an xywh `bbox`."""
        rows = zip(self.names, self.scores.tolist(), xyxy_to_xywh(self.boxes).tolist(), strict=True)
        records = [{"label": name, "score": score, "bbox": box} for name, score, box in rows]
        for record, rle in zip(records, self.run_lengths or (), strict=False):
            record["segmentation"] = as_json_rle(rle)
        return records

    def draw(self) -> PIL.Image.Image:
        """Return the image with its boxes, captions and masks drawn."""
        if self.segments is None:
            # Reversed, so that the highest score is drawn on top.
            masks = pair_labels_with_masks(self.labels, self.run_lengths)[::-1]
        else:
            masks = encode_segment_masks(self.segments)
        captions = format_captions(self.names, self.scores)
        mask_crops = iterate_mask_crops(masks, self.size)
        return draw_boxes(self._get_rgb(), self.boxes, self.labels, captions, masks=mask_crops)

    def __repr__(self) -> str:
        class_counts = Counter(self.names)
        most_common = class_counts.most_common(_MAX_CLASSES_IN_REPR)
        summary = ", ".join(f"{count} × {name}" for name, count in most_common) or "no detections"
        ellipsis = ", ..." if len(class_counts) > _MAX_CLASSES_IN_REPR else ""
        height, width = self.size
        return f"<Result for a {width}×{height} image: {summary}{ellipsis}>"

    def _repr_jpeg_(self) -> bytes:
        """Return a thumbnail of `draw()`, which notebooks display."""
        drawing = self.draw()
        drawing.thumbnail((1280, 1280))
        buffer = io.BytesIO()
        drawing.save(buffer, "JPEG", quality=90)
        return buffer.getvalue()
