"""The three torchvision transforms of the RT-DETR recipe, implemented for `LazyImage`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from .lazy_image import LazyImage
from .photometric import build_color_ops

# Takes torchvision's transform, an image and its (n, 4) xyxy boxes.
type LazyImplementation = Callable[[Any, LazyImage, np.ndarray], tuple[LazyImage, np.ndarray]]

_MAX_CROP_ATTEMPTS = 1000  # torchvision loops forever if no crop can satisfy its options.


def _make_placeholder_inputs(image: LazyImage) -> list[Tensor]:
    """Return a one-element tensor expanded to the image's size, which `make_params` reads."""
    return [torch.zeros(()).expand(3, *image.shape[:2])]


def _apply_photometric_distortion(
    transform: v2.RandomPhotometricDistort, image: LazyImage, boxes: np.ndarray
) -> tuple[LazyImage, np.ndarray]:
    params = transform.make_params(_make_placeholder_inputs(image))
    return image.add_color_ops(build_color_ops(params)), boxes


def _apply_zoom_out(
    transform: v2.RandomZoomOut, image: LazyImage, boxes: np.ndarray
) -> tuple[LazyImage, np.ndarray]:
    if np.random.rand() >= transform.p:
        return image, boxes
    padding = transform.make_params(_make_placeholder_inputs(image))["padding"]
    bgr_fill = np.broadcast_to(transform.fill, 3)[::-1].astype(int).tolist()
    image = image.pad(padding, bgr_fill)
    return image, (boxes + padding[:2] * 2).clip(0, image.shape[1::-1] * 2)


def _sample_crops(transform: v2.RandomIoUCrop, image_wh: np.ndarray) -> np.ndarray:
    """Return up to `transform.trials` random xyxy crops: those with an allowed aspect ratio."""
    scales = np.random.uniform(transform.min_scale, transform.max_scale, (transform.trials, 2))
    crop_wh = (image_wh * scales).astype(int)
    crop_wh = crop_wh[crop_wh.all(1)]
    ratios = crop_wh[:, 0] / crop_wh[:, 1]
    is_allowed = (transform.min_aspect_ratio <= ratios) & (ratios <= transform.max_aspect_ratio)
    crop_wh = crop_wh[is_allowed]
    origins = ((image_wh - crop_wh) * np.random.rand(*crop_wh.shape)).astype(int)
    return np.hstack([origins, origins + crop_wh])


def _apply_iou_crop(
    transform: v2.RandomIoUCrop, image: LazyImage, boxes: np.ndarray
) -> tuple[LazyImage, np.ndarray]:
    """Run torchvision's search, vectorized over trials. Boxes centered outside become zeros."""
    x1, y1, x2, y2 = boxes.T
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    areas = (x2 - x1) * (y2 - y1)
    for _ in range(_MAX_CROP_ATTEMPTS if len(boxes) else 0):
        min_iou = transform.options[np.random.randint(len(transform.options))]
        if min_iou >= 1:
            break
        crops = _sample_crops(transform, np.array(image.shape[1::-1]))
        left, top, right, bottom = crops.T[..., None]  # (trials, 1), to broadcast to (trials, n).
        is_inside = (left < center_x) & (center_x < right) & (top < center_y) & (center_y < bottom)
        widths = np.minimum(x2, right) - np.maximum(x1, left)
        heights = np.minimum(y2, bottom) - np.maximum(y1, top)
        intersections = is_inside * widths * heights
        ious = intersections / (areas + (right - left) * (bottom - top) - intersections)
        valid_indices = np.flatnonzero((is_inside & (ious >= min_iou)).any(1))
        if len(valid_indices):
            crop_index = valid_indices[0]
            left, top, right, bottom = crops[crop_index].tolist()
            cropped_boxes = (boxes - (left, top) * 2).clip(0, (right - left, bottom - top) * 2)
            return image[top:bottom, left:right], cropped_boxes * is_inside[crop_index, :, None]
    return image, boxes


def get_lazy_implementation(transform: v2.Transform) -> LazyImplementation | None:
    if type(transform) is v2.RandomZoomOut:
        return _apply_zoom_out if isinstance(transform.fill, int | float | list | tuple) else None
    implementations: dict[type, LazyImplementation] = {
        v2.RandomPhotometricDistort: _apply_photometric_distortion,
        v2.RandomIoUCrop: _apply_iou_crop,
    }
    return implementations.get(type(transform))
