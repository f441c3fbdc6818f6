"""DEIM's mosaic and mix-up. They cache a worker's recent samples, so no image is decoded twice."""

from collections import deque
from typing import NamedTuple, Self

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmdet.structures.mask import BitmapMasks

from ...image.exif import Size
from .lazy_image import as_lazy_image
from .lazy_masks import as_lazy_masks


class _Sample(NamedTuple):
    pixels: np.ndarray
    xyxy_boxes: np.ndarray  # (n, 4)
    labels: np.ndarray
    ignore_flags: np.ndarray
    masks: np.ndarray | None  # (n, height, width)

    @classmethod
    def from_results(cls, results: dict, size: Size) -> Self:
        """Materialize `results` at `size`, into arrays that share no memory with it."""
        image = as_lazy_image(results["img"])
        masks = results.get("gt_masks")
        if masks is not None:
            masks = as_lazy_masks(masks).resize(size, sample_centers=True).materialize().masks
        scale_factors = np.tile(np.divide(size, image.shape[:2])[::-1], 2)
        xyxy_boxes = np.asarray(get_box_tensor(results["gt_bboxes"])) * scale_factors
        labels = results["gt_bboxes_labels"].copy()
        ignore_flags = results.get("gt_ignore_flags", np.zeros(len(labels), bool)).copy()
        return cls(image.resize(size).materialize().copy(), xyxy_boxes, labels, ignore_flags, masks)


def _merge_samples(results: dict, pixels: np.ndarray, samples: list[_Sample]) -> dict:
    """Store `pixels` in `results`, with every object that is at least one pixel wide and high."""
    _, xyxy_boxes, labels, ignore_flags, masks = zip(*samples, strict=True)
    boxes = np.concatenate(xyxy_boxes).clip(0, pixels.shape[1::-1] * 2).astype(np.float32)
    keep = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
    results.update(img=pixels, img_shape=pixels.shape[:2], gt_bboxes=HorizontalBoxes(boxes[keep]))
    results["gt_bboxes_labels"] = np.concatenate(labels)[keep]
    results["gt_ignore_flags"] = np.concatenate(ignore_flags)[keep]
    if "gt_masks" in results:
        results["gt_masks"] = BitmapMasks(np.concatenate(masks)[keep], *pixels.shape[:2])
    return results


def _warp_objects(sample: _Sample, matrix: np.ndarray, size: Size) -> _Sample:
    """Apply a (2, 3) affine `matrix`. Each box becomes the bounding box of its four vertices."""
    vertices = sample.xyxy_boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    vertices = vertices @ matrix[:, :2].T + matrix[:, 2]
    masks = sample.masks
    if masks is not None:
        warped_masks = [_warp_pixels(mask, matrix, size, cv2.INTER_NEAREST) for mask in masks]
        masks = np.array(warped_masks, np.uint8).reshape(-1, *size)
    return sample._replace(xyxy_boxes=np.hstack([vertices.min(1), vertices.max(1)]), masks=masks)


def _warp_pixels(
    pixels: np.ndarray, matrix: np.ndarray, size: Size, interpolation: int
) -> np.ndarray:
    """Apply `matrix`, whose origin is a pixel's corner, whereas OpenCV's is a pixel's center."""
    translation = matrix[:, 2] + matrix[:, :2].sum(1) / 2 - 0.5
    opencv_matrix = np.column_stack([matrix[:, :2], translation])
    return cv2.warpAffine(pixels, opencv_matrix, size[::-1], flags=interpolation)


@TRANSFORMS.register_module()
class GridMosaic(BaseTransform):
    """Puts the image and three recent ones in a 2×2 grid, then rotates, scales and translates it.

    Args:
        scale: The short edge of each image in the grid, in pixels.
        prob: The probability of making a mosaic.
        degrees: The maximum rotation in either direction.
        shift: The maximum translation, as a fraction of the grid's width and height.
        ratio_range: The range from which the scale factor is sampled uniformly.
        remembered: The cache size: the number of recent images that each worker samples from.
    """

    supports_lazy_inputs = True

    def __init__(
        self,
        scale: int = 320,
        prob: float = 0.5,
        degrees: float = 10,
        shift: float = 0.1,
        ratio_range: tuple[float, float] = (0.5, 1.5),
        remembered: int = 50,
    ) -> None:
        self.scale = scale
        self.prob = prob
        self.degrees = degrees
        self.shift = shift
        self.ratio_range = ratio_range
        self._cache = deque[_Sample](maxlen=remembered)

    def _sample_affine_matrix(self, grid_wh: np.ndarray) -> np.ndarray:
        angle = np.random.uniform(-self.degrees, self.degrees)
        center = tuple((grid_wh / 2).tolist())
        matrix = cv2.getRotationMatrix2D(center, angle, np.random.uniform(*self.ratio_range))
        matrix[:, 2] += grid_wh * np.random.uniform(-self.shift, self.shift, 2)
        return matrix

    def transform(self, results: dict) -> dict:
        if np.random.rand() >= self.prob:
            return results
        image_size = results["img"].shape[:2]
        height, width = (round(length * self.scale / min(image_size)) for length in image_size)
        current = _Sample.from_results(results, (height, width))
        candidates = self._cache or [current]
        indices = np.random.randint(len(candidates), size=3)
        samples = [current, *(candidates[index] for index in indices)]
        self._cache.append(current)

        cell_wh = np.max([sample.pixels.shape[1::-1] for sample in samples], 0)
        cell_origins = cell_wh * [[0, 0], [1, 0], [0, 1], [1, 1]]
        grid_size = (2 * int(cell_wh[1]), 2 * int(cell_wh[0]))
        matrix = self._sample_affine_matrix(2 * cell_wh)
        grid = np.zeros((*grid_size, 3), np.uint8)
        warped_samples = []
        for sample, (left, top) in zip(samples, cell_origins, strict=True):
            height, width = sample.pixels.shape[:2]
            grid[top : top + height, left : left + width] = sample.pixels
            cell_matrix = np.column_stack([matrix[:, :2], matrix @ [left, top, 1]])
            warped_samples.append(_warp_objects(sample, cell_matrix, grid_size))
        results["is_mosaic"] = True
        pixels = _warp_pixels(grid, matrix, grid_size, cv2.INTER_LINEAR)
        return _merge_samples(results, pixels, warped_samples)


@TRANSFORMS.register_module()
class BlendMixUp(BaseTransform):
    """Blends the image with the previous one, and keeps the objects of both. Put it after resizing.

    Args:
        prob: The probability of blending.
        share_range: The range from which the current image's blend weight is sampled uniformly.
    """

    def __init__(self, prob: float = 0.5, share_range: tuple[float, float] = (0.45, 0.55)) -> None:
        self.prob = prob
        self.share_range = share_range
        self._previous_sample: _Sample | None = None

    def transform(self, results: dict) -> dict:
        size = results["img"].shape[:2]
        current = _Sample.from_results(results, size)
        previous = self._previous_sample
        self._previous_sample = current
        if previous is None or np.random.rand() >= self.prob:
            return results
        if previous.pixels.shape != current.pixels.shape:
            scale_matrix = np.eye(2, 3) * np.divide(size, previous.pixels.shape[:2])[::-1, None]
            resized_pixels = cv2.resize(previous.pixels, size[::-1])
            previous = _warp_objects(previous, scale_matrix, size)._replace(pixels=resized_pixels)
        weight = np.random.uniform(*self.share_range)
        pixels = cv2.addWeighted(current.pixels, weight, previous.pixels, 1 - weight, 0)
        return _merge_samples(results, pixels, [current, previous])
