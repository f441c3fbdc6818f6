"""Detecting one image in files with different bytes."""

from collections.abc import Sequence

import cv2

from ..errors import InputError
from .decode import read_image

_THUMBNAIL_SIZE = (32, 32)
_MAX_THUMBNAIL_DIFFERENCE = 8  # In intensity levels. JPEG compression stays below it.


def are_images_similar(paths: Sequence[str]) -> bool:
    """Return whether the images have equal sizes and nearly equal pixels, in any file formats."""
    try:
        images = [read_image(path) for path in paths]
    except InputError:
        return False
    if any(image.shape != images[0].shape for image in images):
        return False
    first, *others = (
        cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for image in images
    )
    return all(cv2.absdiff(other, first).max() <= _MAX_THUMBNAIL_DIFFERENCE for other in others)
