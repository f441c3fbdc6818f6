"""The augmentations of the Mask DINO and RT-DETR recipes."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import pseudo_collate
from mmengine.registry import FUNCTIONS
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Mask

from ...errors import InputError, format_suggestion
from .lazy_image import LazyImage, as_lazy_image
from .lazy_masks import LazyMasks, as_lazy_masks
from .lazy_torchvision import get_lazy_implementation

DEFAULT_BATCH_SCALE_RANGE = (0.75, 1.25)
_BATCH_SCALE_COUNT = 11
_INTERPOLATION_FLAGS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
_JITTER_FILL = (128, 128, 128)
_TORCHVISION_NAMES = [name for name, value in vars(v2).items() if isinstance(value, type)]
_INSTANCE_KEYS = ("gt_bboxes", "gt_bboxes_labels", "gt_masks", "gt_ignore_flags")


@TRANSFORMS.register_module()
class TorchvisionTransform(BaseTransform):
    """Applies a transform of `torchvision.transforms.v2` to the image, its boxes and its masks.

    Args:
        name: The transform's class name, such as 'RandomZoomOut'.
        prob: The probability of calling the transform, which may have its own `p` too.
        on_mosaics: Whether it also applies to the output of `GridMosaic`.
        **settings: Passed to the transform's constructor.
    """

    def __init__(
        self, name: str, prob: float = 1.0, on_mosaics: bool = True, **settings: Any
    ) -> None:
        if name not in _TORCHVISION_NAMES:
            raise InputError(
                f"TorchvisionTransform's name={name!r} is not a transform of "
                f"torchvision.transforms.v2.{format_suggestion(str(name), _TORCHVISION_NAMES)}"
            )
        self.name = name
        self.prob = prob
        self.on_mosaics = on_mosaics
        self.v2_transform = getattr(v2, name)(**settings)
        self._lazy_implementation = get_lazy_implementation(self.v2_transform)

    @property
    def supports_lazy_inputs(self) -> bool:
        return self._lazy_implementation is not None

    def transform(self, results: dict) -> dict:
        if np.random.rand() >= self.prob or (results.get("is_mosaic") and not self.on_mosaics):
            return results
        image = results["img"]
        xyxy = get_box_tensor(results["gt_bboxes"])
        # The lazy implementations transform no masks, which is correct only for a change of color.
        is_photometric = type(self.v2_transform) is v2.RandomPhotometricDistort
        transforms_masks = "gt_masks" in results and not is_photometric
        if self._lazy_implementation and isinstance(image, LazyImage) and not transforms_masks:
            image, boxes = self._lazy_implementation(self.v2_transform, image, np.asarray(xyxy))
        else:
            image, boxes, masks = self._transform_pixels(image, xyxy, results.get("gt_masks"))
            if transforms_masks:
                results["gt_masks"] = masks
        results.update(img=image, img_shape=image.shape[:2])
        results["gt_bboxes"] = HorizontalBoxes(boxes, dtype=torch.float32)
        return results

    def _transform_pixels(
        self, image: Any, xyxy: torch.Tensor, masks: Any
    ) -> tuple[np.ndarray, np.ndarray, BitmapMasks | None]:
        """Run torchvision's own implementation, materializing a lazy `image` and `masks` first."""
        if isinstance(image, LazyImage):
            image = image.materialize()
        if isinstance(masks, LazyMasks):
            masks = masks.materialize()
        rgb_image, boxes, masks = self.v2_transform(
            PIL.Image.fromarray(image[..., ::-1].astype(np.uint8)),
            BoundingBoxes(xyxy, format="XYXY", canvas_size=image.shape[:2]),
            None if masks is None else Mask(masks.to_ndarray().astype(np.uint8)),
        )
        if masks is not None:
            masks = BitmapMasks(masks.numpy(), rgb_image.height, rgb_image.width)
        return np.array(rgb_image)[..., ::-1], boxes.numpy(), masks


@TRANSFORMS.register_module()
class LargeScaleJitter(BaseTransform):
    """Resizes the image to fit a random multiple of `scale`, then crops and pads it to `scale`.

    The boxes are recomputed from the masks.

    Args:
        scale: The output (width, height), in pixels.
        ratio_range: The range from which the multiple of `scale` is sampled uniformly.
        keep_vanished: Whether to keep objects whose masks become empty, with all-zero boxes.
    """

    supports_lazy_inputs = True

    def __init__(
        self,
        scale: tuple[int, int] = (1024, 1024),
        ratio_range: tuple[float, float] = (0.1, 2.0),
        keep_vanished: bool = False,
    ) -> None:
        self.output_wh = np.array(scale)
        self.ratio_range = ratio_range
        self.keep_vanished = keep_vanished

    def transform(self, results: dict) -> dict:
        image = as_lazy_image(results["img"])
        image_wh = np.array(image.shape[1::-1])
        factor = np.random.uniform(*self.ratio_range) * (self.output_wh / image_wh).min()
        resized_wh = np.maximum((image_wh * factor).round(), 1).astype(int)
        resized_size = tuple(resized_wh[::-1].tolist())
        crop_wh = np.minimum(resized_wh, self.output_wh)
        crop_origin = ((resized_wh - crop_wh) * np.random.rand()).round().astype(int)
        crop_xyxy = np.concatenate([crop_origin, crop_origin + crop_wh])
        padding = [0, 0, *(self.output_wh - crop_wh).tolist()]

        left, top, right, bottom = crop_xyxy
        image = image.resize(resized_size)[top:bottom, left:right]
        pixels = image.pad(padding, _JITTER_FILL).materialize()
        lazy_masks = as_lazy_masks(results["gt_masks"]).resize(resized_size, sample_centers=True)
        masks, boxes = lazy_masks.crop(crop_xyxy).materialize_with_boxes(pixels.shape[:2])
        results.update(
            img=pixels, img_shape=pixels.shape[:2], gt_masks=masks, gt_bboxes=HorizontalBoxes(boxes)
        )
        is_visible = boxes.any(1)
        if not (self.keep_vanished or is_visible.all()):
            visible_indices = np.flatnonzero(is_visible)
            results |= {key: results[key][visible_indices] for key in _INSTANCE_KEYS}
        return results


def _resize_planes(planes: torch.Tensor, height: int, width: int, flag: int) -> torch.Tensor:
    """Resize a (channels, height, width) tensor. OpenCV takes a quarter of torch's time."""
    if planes.shape[1:] == (height, width):
        return planes
    resized = planes.new_empty(len(planes), height, width)
    for plane, destination in zip(planes.numpy(), resized.numpy(), strict=True):
        cv2.resize(plane, (width, height), destination, interpolation=flag)
    return resized


@FUNCTIONS.register_module()
def resizing_collate(
    batch: Sequence[dict],
    unchanged_weight: int = 3,
    multiple: int = 32,
    factors: Sequence[float] = DEFAULT_BATCH_SCALE_RANGE,
    interpolation: str = "nearest",
) -> dict:
    """Collate a batch, and resize all of its images by one random factor (multi-scale training).

    Args:
        batch: The packed samples.
        unchanged_weight: The factor 1 is added to the candidates `unchanged_weight - 1` times.
        multiple: Heights and widths are rounded to a multiple of this many pixels.
        factors: The minimum and maximum of eleven evenly spaced candidate factors.
        interpolation: 'nearest' or 'bilinear', for the images. Masks always use 'nearest'.
    """
    if interpolation not in _INTERPOLATION_FLAGS:
        raise InputError(
            f"resizing_collate's interpolation must be one of {list(_INTERPOLATION_FLAGS)}, "
            f"not {interpolation!r}."
        )
    data = pseudo_collate(batch)
    interpolation_flag = _INTERPOLATION_FLAGS[interpolation]
    candidate_factors = np.linspace(min(factors), max(factors), _BATCH_SCALE_COUNT)
    factor = np.random.choice([*candidate_factors, *[1.0] * (unchanged_weight - 1)])
    for index, (image, sample) in enumerate(zip(data["inputs"], data["data_samples"], strict=True)):
        height, width = (
            multiple * max(round(length * factor / multiple), 1) for length in image.shape[1:]
        )
        data["inputs"][index] = _resize_planes(image, height, width, interpolation_flag)
        instances = sample.gt_instances
        instances.bboxes.rescale_((width / image.shape[2], height / image.shape[1]))
        if "masks" in instances:
            masks = torch.from_numpy(instances.masks.to_ndarray())
            masks = _resize_planes(masks, height, width, cv2.INTER_NEAREST_EXACT)
            instances.masks = BitmapMasks(masks.numpy(), height, width)
        sample.set_metainfo({"img_shape": (height, width)})
    return data
