"""Concatenating the annotations of several directories or formats, with classes matched by name."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..structures.annotations import Annotations, ImageRecord, MaskMode
from ..structures.class_names import merge_class_names
from .formats.coco_records import report_missing_masks


def _make_unique_id(source_index: int, image_id: object) -> str:
    """Prefix the source's number, so that the id cannot be mistaken for one from a label file."""
    return f"{source_index + 1}/{image_id}"


def _concat_images(sources: Sequence[Annotations]) -> list[ImageRecord]:
    """Return all images with unique ids, and with file names relative to their common directory."""
    images = [
        image._replace(id=_make_unique_id(index, image.id), path=os.path.abspath(str(image.path)))
        for index, source in enumerate(sources)
        for image in source.images
    ]
    root = os.path.commonpath({os.path.dirname(str(image.path)) for image in images})
    return [
        image._replace(file_name=str(image.path)[len(root) :].lstrip(os.sep).replace(os.sep, "/"))
        for image in images
    ]


def concat_annotations(sources: Sequence[Annotations]) -> Annotations:
    """Concatenate `sources`. Masks are kept only if every source with objects has them."""
    if len(sources) == 1:
        return sources[0]
    panoptic_sources = [source for source in sources if source.is_panoptic]
    if panoptic_sources and any(
        len(source.labels) and not source.is_panoptic for source in sources
    ):
        raise InputError(
            f"{panoptic_sources[0].path} is panoptic, and can only be joined with other panoptic "
            "annotations."
        )
    real_classes = merge_class_names(source.get_real_classes() for source in sources)
    classes = real_classes or sources[0].classes
    sources = [source.remap_classes(classes) for source in sources]

    repairs = sum((source.repairs for source in sources), Counter[str]())
    masks = [source.masks for source in sources if source.masks is not None]
    maskless_sources = [source for source in sources if source.masks is None]
    if masks:
        maskless_sources = [source for source in maskless_sources if len(source.labels)]
    if maskless_sources and any(map(len, masks)):
        missing_count = sum(len(source.labels) for source in maskless_sources)
        path = str(maskless_sources[0].path)
        repairs += report_missing_masks(MaskMode.OPTIONAL, path, missing_count)

    offsets = np.cumsum([0, *(len(source.images) for source in sources[:-1])])
    image_indices = [
        source.image_indices + offset for source, offset in zip(sources, offsets, strict=True)
    ]
    columns = {
        name: np.concatenate([getattr(source, name) for source in sources])
        for name in ("labels", "xywh_boxes", "areas", "crowd", "ignored")
    }
    return Annotations(
        Path(f"{' + '.join(str(source.path) for source in sources)} (joined)"),
        classes,
        {label: label for label in range(len(classes))},
        placeholders=set(classes) - set(real_classes),
        stuff=set().union(*(source.stuff for source in sources)),
        images=_concat_images(sources),
        image_indices=np.concatenate(image_indices),
        masks=None if maskless_sources else np.concatenate(masks),
        repairs=repairs,
        repaired_images=frozenset(
            _make_unique_id(index, image_id)
            for index, source in enumerate(sources)
            for image_id in source.repaired_images
        ),
        copies=tuple(
            image._replace(id=_make_unique_id(index, image.id))
            for index, source in enumerate(sources)
            for image in source.copies
        ),
        **columns,
    )
