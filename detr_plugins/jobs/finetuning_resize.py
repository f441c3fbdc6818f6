"""Choosing the image size and the resize augmentation for fine-tuning, from the data."""

import math
from collections.abc import Sequence
from copy import deepcopy
from itertools import chain

import numpy as np
from mmengine import Config, ConfigDict

from ..configuration import accessors
from ..configuration.datasets import get_pipelines
from ..configuration.image_sizes import replace_image_size
from ..image.exif import Size
from ..structures.annotations import Annotations
from .model_probes import measure_finest_stride

MIN_LONG_SIDE = 256
MAX_LONG_SIDE = 1333
BASE_SIDE = 800  # Limits the short side, and the long side unless the objects are small.
MIN_OBJECT_STRIDES = 1.5  # The smallest class's median size, in strides of the finest feature map.


def choose_scale(
    training_sets: Sequence[Annotations], stride: int, multiple: int, long_side: int | None = None
) -> tuple[int, int]:
    """Return the long and the short side: the images' median, enlarged if the objects are small.

    Chosen sides are multiples of `multiple`. With a `long_side`, only the short side is chosen.
    """
    sorted_sizes = [
        np.sort(np.array([image.size for image in annotations.images]), 1)
        for annotations in training_sets
    ]
    class_fractions = []  # Each class's median object size, as a fraction of the long side.
    for annotations, sizes in zip(training_sets, sorted_sizes, strict=True):
        object_sizes = np.sqrt(annotations.xywh_boxes[:, 2:].prod(1))
        fractions = object_sizes / sizes[annotations.image_indices, 1]
        labels = annotations.labels
        class_fractions += [np.median(fractions[labels == label]) for label in np.unique(labels)]
    short_sides, long_sides = np.concatenate(sorted_sizes).T
    aspect_ratio = float(np.median(short_sides / long_sides))
    if long_side is not None:
        return long_side, min(multiple * math.ceil(long_side * aspect_ratio / multiple), long_side)
    side_for_objects = MIN_OBJECT_STRIDES * stride / min(class_fractions)
    side_for_images = min(np.median(long_sides), BASE_SIDE)
    chosen_side = np.clip(max(side_for_objects, side_for_images), MIN_LONG_SIDE, MAX_LONG_SIDE)
    short_side = min(chosen_side * aspect_ratio, BASE_SIDE)
    return multiple * round(chosen_side / multiple), multiple * max(round(short_side / multiple), 2)


def _get_scale_for_long_side(
    sample_sizes: Sequence[Size], multiple: int, long_side: int
) -> tuple[int, int]:
    """Return the smallest scale at which every training image reaches `long_side`."""
    sizes = np.array(sample_sizes)
    short_side = long_side * (sizes.min(1) / sizes.max(1)).max()
    return long_side, min(multiple * math.ceil(short_side / multiple), long_side)


def make_resize_augmentation(long_side: int, short_side: int) -> dict:
    """Return the config of a random resize, which follows a random crop for half of the images.

    Crops keep the aspect ratio, so that there are few distinct sizes, and batches need little padding.
    """
    scales = [
        (round(long_side * factor), round(short_side * factor)) for factor in (0.7, 0.8, 0.9, 1.0)
    ]
    resize = {"type": "RandomChoiceResize", "resize_type": "ShortSideResize", "scales": scales}
    crop = {"type": "RandomCrop", "crop_type": "relative", "allow_negative_crop": True}
    crop_branches = [
        [{**crop, "crop_size": (fraction, fraction)}, resize] for fraction in (0.6, 0.7, 0.8, 0.9)
    ]
    probabilities = [0.5] + [1 / 8] * 4
    return {"type": "RandomChoice", "transforms": [[resize], *crop_branches], "prob": probabilities}


def _get_replaceable_transforms(built_in_config: Config) -> list[dict]:
    if "fine_tuning" in built_in_config:
        return built_in_config.fine_tuning.replaces
    transforms = filter(
        accessors.is_processing_transform, accessors.get_transforms(built_in_config, "train")
    )
    return [
        transform for transform in transforms if accessors.get_type_name(transform) != "RandomFlip"
    ]


def apply_image_size(
    config: Config,
    replaceable: Sequence[dict] | None,
    training_sets: Sequence[Annotations],
    sample_sizes: Sequence[Size],
    long_side: int | None,
) -> Config:
    """Return a copy with the built-in resizing replaced. Any other transform is the user's, and stays."""
    config = deepcopy(config)
    if replaceable is None:
        replaceable = list(
            chain(*accessors.get_default_values(config, _get_replaceable_transforms))
        )
    training_transforms = accessors.get_transforms(config, "train")
    if not any(accessors.equals_any(transform, replaceable) for transform in training_transforms):
        return replace_image_size(config, long_side) if long_side else config

    built_in_preprocessing = list(
        chain(*accessors.get_default_values(config, accessors.get_preprocessing))
    )
    user_preprocessing = [
        transform
        for transform in accessors.get_preprocessing(config)
        if not accessors.equals_any(transform, built_in_preprocessing)
    ]
    multiple = (
        accessors.get_pad_size_divisor(config) if accessors.get_pad_size_divisor(config) > 1 else 32
    )
    if long_side:
        scale = _get_scale_for_long_side(sample_sizes, multiple, long_side)
    else:
        stride = measure_finest_stride(config)
        user_long_side = accessors.get_long_edge(user_preprocessing)
        scale = choose_scale(training_sets, stride, multiple, user_long_side)
    for pipeline in get_pipelines(config, "train"):
        augmentation = ConfigDict(make_resize_augmentation(*scale))
        pipeline[:] = [
            augmentation if accessors.equals_any(transform, replaceable) else transform
            for transform in pipeline
        ]
    for pipeline in get_pipelines(config, "val", "test"):
        for index, transform in enumerate(pipeline):
            is_replaceable = long_side or accessors.equals_any(transform, built_in_preprocessing)
            if "scale" in transform and is_replaceable:
                pipeline[index] = ConfigDict(type="ShortSideResize", scale=scale)
    return config
