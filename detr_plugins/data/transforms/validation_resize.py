"""Resizing validation images as `Predictor` does, so that both see the same pixels on a CPU."""

from collections.abc import Sequence

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from ...configuration.accessors import get_type_name, is_processing_transform
from ...image.resize_sizes import is_antialiased, is_simple_resize
from ...ops.resize import resize_on_host
from .lazy_image import LazyImage
from .resize import LazyResize


class _VectorizedResize(BaseTransform):
    """The Pillow resize of `config`, except that torch computes the pixels of a uint8 image."""

    def __init__(self, config: dict) -> None:
        if get_type_name(config) == "Resize":
            config = {**config, "type": LazyResize}
        self.resize = TRANSFORMS.build(config)

    def transform(self, results: dict) -> dict:
        image = results["img"]
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            return self.resize(results)
        results = self.resize({**results, "img": LazyImage.from_array(image)})
        results["img"] = np.ascontiguousarray(resize_on_host(image, results["img_shape"]))
        return results


def vectorize_resize(transform_configs: Sequence[dict]) -> list:
    """Replace the resize of a test pipeline that only loads, resizes with Pillow and packs."""
    steps = list(filter(is_processing_transform, transform_configs))
    if not (is_simple_resize(steps) and is_antialiased(steps[0])):
        return list(transform_configs)
    return [
        _VectorizedResize(config) if config == steps[0] else config for config in transform_configs
    ]
