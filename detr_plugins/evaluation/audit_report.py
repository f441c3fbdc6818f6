"""An audit's findings, and its page of crops. The markup is in visualization/templates/audit.html."""

import io
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from ..data.discovery.file_report import escape_unprintable
from ..errors import format_count, format_names
from ..image.decode import read_image
from ..structures.annotations import Annotations
from ..structures.boxes import compute_iou, xywh_to_xyxy, xyxy_to_xywh
from ..visualization.pages import EmbeddedImage, write_page
from .label_errors import ErrorKind, LabelError

AUDIT_FILE_NAME = "audit.html"
KIND_TITLES = {
    ErrorKind.MISSING: "Missing object",
    ErrorKind.WRONG_CLASS: "Wrong class",
    ErrorKind.LOOSE: "Loose box",
    ErrorKind.SPURIOUS: "Spurious box",
}
_CROP_CONTEXT_FACTOR = 2  # A crop's edge, relative to the long edge of its boxes.
_MIN_CROP_EDGE = 64  # In the image's pixels.
_MAX_ENCODED_EDGE = 320

type Finding = dict[str, Any]


class _Crop(NamedTuple):
    finding: Finding
    description: str
    image: EmbeddedImage
    region: list[int]  # xywh, in the image's pixels.
    neighbor_boxes: list[list[float]]  # xywh: the other labels in the region.


def to_finding(error: LabelError, annotations: Annotations, split: str) -> Finding:
    """Return `error` as JSON values, with class names and xywh boxes."""
    image = annotations.images[error.image_index]
    suggested_bbox = None
    suggested_label = None
    if error.suggestion is not None:
        suggested_bbox = xyxy_to_xywh(error.suggestion.box[None])[0].round(2).tolist()
        suggested_label = annotations.classes[error.suggestion.label]
    bbox = suggested_bbox
    label = None
    if error.object_index is not None:
        bbox = annotations.xywh_boxes[error.object_index].tolist()
        label = annotations.classes[annotations.labels[error.object_index]]
    return {
        "file_name": image.file_name,
        "kind": error.kind.value,
        "bbox": bbox,
        "score": error.score,
        "label": label,
        "suggested_label": suggested_label,
        "suggested_bbox": suggested_bbox,
        "split": split,
        "path": image.path,
    }


def describe_classes(finding: Finding) -> str:
    """Return the class of `finding`, and for a wrong class also the suggested one."""
    names = dict.fromkeys(filter(None, [finding["label"], finding["suggested_label"]]))
    return ", probably ".join(map(escape_unprintable, names))


def format_summary(result: Mapping[str, Any]) -> str:
    """Return a sentence with the counts in `result`, which `audit` returned."""
    counts = Counter(finding["kind"] for finding in result["findings"])
    text = (
        f"{format_count(counts.total(), 'finding')} with a score of at least {result['min_score']:g}"
        f", for {format_count(result['labels'], 'label')} in {format_count(result['images'], 'image')}"
    )
    kind_counts = ", ".join(f"{counts[kind]} {kind}" for kind in ErrorKind)
    return f"{text}: {kind_counts}." if counts else f"{text}."


def collect_notes(result: Mapping[str, Any]) -> list[str]:
    """Describe what `result` does not cover, and what limits its accuracy."""
    notes = [f"{count} {repair}" for repair, count in result["repairs"].items()]
    if missing_classes := result["classes_the_model_lacks"]:
        names = format_names(list(map(escape_unprintable, missing_classes)))
        notes.append(f"not audited, because the model lacks these classes: {names}")
    if training_count := result["training_images"]:
        notes.append(
            f"the model trained on {training_count} of the images, "
            "so it may have learned some of their errors"
        )
    return notes


def _compute_region(xyxy_boxes: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Return an xyxy square around the boxes, moved and clipped to fit in `image_size` (x, y)."""
    top_left = xyxy_boxes[:, :2].min(0)
    bottom_right = xyxy_boxes[:, 2:].max(0)
    edge = max(_CROP_CONTEXT_FACTOR * (bottom_right - top_left).max(), _MIN_CROP_EDGE)
    size = np.minimum(round(edge), image_size)
    origin = ((top_left + bottom_right - size) / 2).round().clip(0, image_size - size)
    return np.concatenate([origin, origin + size]).astype(int)


def _make_crop(finding: Finding, bgr: np.ndarray, other_xywh_boxes: np.ndarray) -> _Crop:
    xywh_boxes = np.array(list(filter(None, [finding["bbox"], finding["suggested_bbox"]])))
    region = _compute_region(xywh_to_xyxy(xywh_boxes), np.array(bgr.shape[1::-1]))
    left, top, right, bottom = region.tolist()
    image = PIL.Image.fromarray(np.ascontiguousarray(bgr[top:bottom, left:right, ::-1]))
    image.thumbnail((_MAX_ENCODED_EDGE, _MAX_ENCODED_EDGE))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    caption = f"{finding['split']}: {escape_unprintable(finding['file_name'])}"
    is_visible = compute_iou(xywh_to_xyxy(other_xywh_boxes), region[None])[:, 0] > 0
    return _Crop(
        finding,
        describe_classes(finding),
        EmbeddedImage(content.getvalue(), "image/jpeg", caption),
        region=[left, top, right - left, bottom - top],
        neighbor_boxes=other_xywh_boxes[is_visible].round(1).tolist(),
    )


def write_audit_page(
    result: Mapping[str, Any],
    errors: Sequence[LabelError],
    annotations: Annotations,
    pixel_range: Sequence[float] | None,
    title: str,
    path: Path,
) -> None:
    """Write a self-contained page with a crop for each of `errors`, the first findings of `result`."""
    ranks_by_image = defaultdict(list)
    for rank, error in enumerate(errors):
        ranks_by_image[error.image_index].append(rank)
    crops = {}
    for image_index, ranks in ranks_by_image.items():
        bgr = read_image(str(annotations.images[image_index].path), pixel_range)
        objects = annotations.get_object_slice(image_index)
        for rank in ranks:
            is_other = np.arange(objects.start, objects.stop) != errors[rank].object_index
            other_boxes = annotations.xywh_boxes[objects][is_other]
            crops[rank] = _make_crop(result["findings"][rank], bgr, other_boxes)
    summary = format_summary(result)
    if len(errors) < len(result["findings"]):
        summary += f" This page has the first {len(errors)}."
    kind_counts = Counter(error.kind for error in errors)
    write_page(
        path,
        "audit.html",
        escape_unprintable(title),
        summary=summary,
        notes=collect_notes(result),
        file_report=result["file_report"],
        crops=[crops[rank] for rank in range(len(errors))],
        kind_counts={kind: kind_counts[kind] for kind in ErrorKind if kind_counts[kind]},
        kind_titles=KIND_TITLES,
    )
