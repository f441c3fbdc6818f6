"""The options of one prediction call, as requested and as resolved."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from ..errors import InputError, format_suggestion
from ..structures.class_names import match_class_names
from ..structures.detections import INSTANCE_OFFSET, ImageDetections

_MAX_LISTED_CLASSES = 20


class CallOptions(TypedDict, total=False):
    """Overrides of a predictor's options for one call. None keeps the predictor's value."""

    threshold: float | None
    nms: float | None
    classes: Sequence[str] | str | None
    tile: int | None
    bgr: bool | None


class ResolvedOptions(NamedTuple):
    """Validated options, with the defaults applied."""

    threshold: float
    nms: float
    labels: list[int] | None  # of the classes to keep, or None for all
    tile: int | None
    bgr: bool

    def filter_classes(self, detections: ImageDetections) -> ImageDetections:
        """Drop the detections of classes outside `labels`, and set their segments to -1."""
        if self.labels is None:
            return detections
        if detections.segments is not None:
            is_kept = np.isin(detections.segments % INSTANCE_OFFSET, self.labels)
            detections = detections._replace(segments=np.where(is_kept, detections.segments, -1))
        return detections.select_by_index(np.flatnonzero(np.isin(detections.labels, self.labels)))


def resolve_labels(requested_names: Sequence[str] | str, classes: Sequence[str]) -> list[int]:
    """Return the indices in `classes` of `requested_names`, or raise `InputError` for an unknown one."""
    names = [requested_names] if isinstance(requested_names, (str, int)) else list(requested_names)
    if not names:
        raise InputError("classes is empty. Name at least one class, or omit it to keep all.")
    matches = match_class_names(list(map(str, names)), classes)
    for name in names:
        if name not in matches:
            omission = " and more" if len(classes) > _MAX_LISTED_CLASSES else ""
            listing = f"{list(classes[:_MAX_LISTED_CLASSES])}{omission}"
            suggestion = format_suggestion(str(name), classes)
            raise InputError(f"The model has no class {name!r}, only {listing}.{suggestion}")
    return [label for label, name in enumerate(classes) if name in matches.values()]
