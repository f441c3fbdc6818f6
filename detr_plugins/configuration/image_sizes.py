"""Changing the image sizes in a config's pipelines."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from mmengine import Config, ConfigDict

from ..errors import InputError
from .accessors import get_pad_size_divisor, get_test_resize, is_processing_transform
from .datasets import get_pipelines
from .input_size import find_resize, keeps_aspect_ratio, replace_long_edge

_SIZE_KEYS = ("scale", "scales", "img_scale", "size", "crop_size", "border")
_TYPICAL_ASPECT_RATIO = 4 / 3  # Crops, mosaics and padding keep their proportion to such an image.


def set_preprocessing(config: Config, transforms: Sequence[dict], split: str = "test") -> None:
    """Replace the transforms between loading and packing in each pipeline of `split`, in place."""
    for pipeline in get_pipelines(config, split):
        is_processing = list(map(is_processing_transform, pipeline))
        index = is_processing.index(True) if any(is_processing) else -1
        kept = [transform for transform in pipeline if not is_processing_transform(transform)]
        pipeline[:] = [*kept[:index], *map(ConfigDict, transforms), *kept[index:]]


def rescale_lengths(value: Any, factor: float, is_size: bool = False) -> Any:
    """Return the transforms in `value` with every length in pixels multiplied by `factor`."""
    if isinstance(value, Mapping):
        return {
            key: rescale_lengths(item, factor, key in _SIZE_KEYS) for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return type(value)(rescale_lengths(item, factor, is_size) for item in value)
    return round(value * factor) if is_size and isinstance(value, int) and abs(value) > 1 else value


def _rescale_to_size(value: Any, test_scale: Sequence[int], size: int, factor: float) -> Any:
    """Return transforms with lengths multiplied by `factor`, and with square resize targets.

    A resize to 60% of `test_scale` becomes one to a long edge of 60% of `size`, at any aspect ratio.
    """

    def convert_scale(scale: Any) -> Any:
        if not isinstance(scale, (list, tuple)):
            return rescale_lengths(scale, factor, is_size=True)
        if isinstance(scale[0], (list, tuple)):
            return list(map(convert_scale, scale))
        if max(scale) > max(test_scale):  # It sets only the short edge, as before DETR's crop.
            return rescale_lengths(scale, factor, is_size=True)
        fraction = min(max(scale) / max(test_scale), min(scale) / min(test_scale))
        return (round(size * fraction),) * 2

    if isinstance(value, (list, tuple)):
        return type(value)(_rescale_to_size(item, test_scale, size, factor) for item in value)
    if not isinstance(value, Mapping):
        return value
    transform = rescale_lengths(value, factor)
    for key, item in value.items():
        if key in ("scale", "scales") and keeps_aspect_ratio(value):
            transform[key] = convert_scale(item)
        elif key not in _SIZE_KEYS:
            transform[key] = _rescale_to_size(item, test_scale, size, factor)
    return transform


def replace_image_size(config: Config, size: int) -> Config:
    """Return a copy whose test images have the long edge `size`, with other lengths in proportion."""
    resize = get_test_resize(config)
    if resize is None:
        raise InputError(
            f"Cannot set size={size}: the config's test pipeline has no resize transform with a scale."
        )
    scale = resize["scale"]
    long_edge = max(scale)
    if keeps_aspect_ratio(resize):
        long_edge = min(long_edge, _TYPICAL_ASPECT_RATIO * min(scale))
    config = deepcopy(config)
    for pipeline in get_pipelines(config, "train"):
        pipeline[:] = map(ConfigDict, _rescale_to_size(pipeline, scale, size, size / long_edge))
    for pipeline in filter(find_resize, get_pipelines(config, "val", "test")):
        transforms = replace_long_edge(pipeline, size, get_pad_size_divisor(config))
        pipeline[:] = map(ConfigDict, transforms)
    return config


def describe_size(config: Config) -> str | None:
    """Return how test images are resized, as a phrase that follows 'Images are resized'."""
    resize = get_test_resize(config)
    if resize is None:
        return None
    width, height = resize["scale"]
    if not keeps_aspect_ratio(resize):
        return f"to {width}×{height} pixels"
    if width == height:
        return f"to a long side of {width} pixels"
    return f"to fit in {width}×{height} pixels"
