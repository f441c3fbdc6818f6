"""A training pipeline that transforms the boxes first, and materializes pixels only on demand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import cv2
import numpy as np
from mmcv.transforms import Compose, RandomApply, RandomChoice, RandomChoiceResize
from mmdet.datasets.transforms import (
    FilterAnnotations,
    LoadAnnotations,
    PackDetInputs,
    RandomCrop,
    RandomFlip,
    Resize,
)
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ...image.decode import read_image, read_jpeg_size
from .lazy_image import LazyImage
from .lazy_masks import LazyMasks
from .loading import LoadLabelledImage
from .resize import LazyResize


def _is_uint8_bgr(image: Any) -> TypeGuard[np.ndarray]:
    return isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)


class _LazyLoadImage(LoadLabelledImage):
    """`LoadLabelledImage`, but a JPEG is decoded later, at the resolution that the output needs."""

    def transform(self, results: dict) -> dict:
        path = results["img_path"]
        if size := read_jpeg_size(path):
            image = LazyImage.from_jpeg(path, size)
        else:
            image = LazyImage.from_array(read_image(path, results.get("pixel_range")))
        results.update(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
        return results


class _LazyLoadAnnotations(LoadAnnotations):
    """`LoadAnnotations`, but masks remain polygons or RLEs until they are materialized."""

    supports_lazy_inputs = True

    def _load_masks(self, results: dict) -> None:
        if self.poly2mask:
            sources = self._process_masks(results)
            results["gt_masks"] = LazyMasks.from_sources(sources, results["ori_shape"])
        else:
            super()._load_masks(results)


class _FastPackDetInputs(PackDetInputs):
    """`PackDetInputs`, without its slow copies of the image and the masks."""

    def transform(self, results: dict) -> dict:
        results = dict(results)
        image = results.get("img")
        if _is_uint8_bgr(image):
            planes = np.empty((3, *image.shape[:2]), np.uint8)
            cv2.split(image, list(planes))
            results["img"] = planes.transpose(1, 2, 0)
        if "gt_masks" not in results or np.any(results.get("gt_ignore_flags", True)):
            return super().transform(results)
        masks = results.pop("gt_masks")
        packed = super().transform(results)
        sample = packed["data_samples"]
        sample.gt_instances.masks = masks
        sample.ignored_instances.masks = masks[np.arange(0)]
        return packed


TRANSFORM_REPLACEMENTS = {
    LoadAnnotations: _LazyLoadAnnotations,
    Resize: LazyResize,
    PackDetInputs: _FastPackDetInputs,
}


def _replace_transform(config: dict) -> dict:
    """Return the config of a faster transform that produces the same sample, if there is one."""
    if config["type"] == "LoadLabelledImage" and not config.get("to_float32"):
        return {**config, "type": _LazyLoadImage}
    replacement = TRANSFORM_REPLACEMENTS.get(TRANSFORMS.get(config["type"]))
    return {**config, "type": replacement} if replacement else config


def _supports_lazy_inputs(transform: Any) -> bool:
    """Return whether `transform` accepts `LazyImage` and `LazyMasks`.

    A class declares it with `supports_lazy_inputs`. That is not inherited, because a subclass may
    read pixels.
    """
    transform_type = type(transform)
    if transform_type is RandomChoiceResize:
        return _supports_lazy_inputs(transform.resize)
    if transform_type is RandomCrop:
        return not transform.recompute_bbox
    if transform_type is FilterAnnotations:
        return not transform.by_mask
    if transform_type is RandomFlip:
        return True
    return "supports_lazy_inputs" in vars(transform_type) and transform.supports_lazy_inputs


def _sample_transforms(transforms: Iterable[Any]) -> Iterator[Callable]:
    """Yield the transforms for one sample, resolving the random choices of wrappers."""
    for transform in transforms:
        if type(transform) is RandomChoice:
            yield from _sample_transforms(transform.transforms[transform.random_pipeline_index()])
        elif type(transform) is RandomApply:
            yield from _sample_transforms(transform.transforms if transform.random_apply() else ())
        elif type(transform) is Compose:
            yield from _sample_transforms(transform)
        else:
            yield transform


def _make_results_lazy(results: dict) -> dict:
    image = results.get("img")
    if _is_uint8_bgr(image):
        results["img"] = LazyImage.from_array(image)
    masks = results.get("gt_masks")
    if type(masks) is BitmapMasks:
        results["gt_masks"] = LazyMasks.from_bitmaps(masks)
    return results


def _materialize_results(results: dict) -> dict:
    for key in ("img", "gt_masks"):
        if key in results and isinstance(results[key], LazyImage | LazyMasks):
            results[key] = results[key].materialize()
    return results


class LazyPipeline(Compose):
    """Defers flips, crops, padding, resizing and color operations, so their cost follows the output size.

    All other transforms, and the caller, receive materialized arrays.
    """

    def __init__(self, transform_configs: Sequence[dict]) -> None:
        super().__init__([_replace_transform(config) for config in transform_configs])

    def transform(self, results: dict) -> dict | None:
        for transform in _sample_transforms(self.transforms):
            if _supports_lazy_inputs(transform):
                results = transform(_make_results_lazy(results))
            else:
                results = transform(_materialize_results(results))
            if results is None:
                return None
        return _materialize_results(results)
