"""Which images are kept out of training, and which are kept out of evaluation."""

import hashlib
from collections.abc import Collection

import numpy as np

from ..errors import InputError
from .annotations import Annotations, ImageRecord

VALIDATION_FRACTION = 0.2


def compute_sort_key(image: ImageRecord) -> list[bytes]:
    """Return a pseudorandom key from the image's name. The lowest keys are held out."""
    names = image.split_key or image.file_name, image.file_name
    return [hashlib.sha256(name.encode(errors="surrogatepass")).digest() for name in names]


def get_validation_count(annotations: Annotations, candidate_count: int) -> int:
    """Return how many to hold out, if `candidate_count` of the images may be held out."""
    if len(annotations.images) < 2:
        raise InputError(
            f"{annotations.path} has one distinct image, too few for training and validation."
        )
    return max(round(candidate_count * VALIDATION_FRACTION), 1)


def select_validation_images(annotations: Annotations) -> np.ndarray:
    """Return the boolean mask of the images that releases up to 0.3.0 held out, by name alone."""
    keys = list(map(compute_sort_key, annotations.images))
    last_key = sorted(keys)[get_validation_count(annotations, len(keys)) - 1]
    return np.array([key <= last_key for key in keys])


def exclude_training_images(
    annotations: Annotations, trained_on: Collection[str], advice: str = "Score other images."
) -> tuple[Annotations, int]:
    """Return the annotations without the training images, and the number of images removed.

    Args:
        trained_on: The content hashes of the training images.
        advice: What the user of the calling command can do if no image remains.
    """
    remaining = annotations.exclude_images(trained_on)
    if not remaining.images:
        raise InputError(
            f"Every image of {annotations.path} is a training image, so its score would mean "
            f"nothing. {advice}"
        )
    return remaining, len(annotations.images) - len(remaining.images)
