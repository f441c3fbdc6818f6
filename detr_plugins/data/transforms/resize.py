"""Resize transforms with Pillow's bilinear filter."""

import numpy as np
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS

from ...image.resize_sizes import compute_fit_size, compute_keep_ratio_size, compute_short_edge_size
from .lazy_image import LazyImage


class LazyResize(Resize):
    """MMDetection's `Resize`, which also accepts a `LazyImage` if it uses Pillow's bilinear filter."""

    @property
    def supports_lazy_inputs(self) -> bool:
        return self.backend == "pillow" and self.interpolation == "bilinear"

    def _resize_img(self, results: dict) -> None:
        image = results.get("img")
        if not isinstance(image, LazyImage):
            super()._resize_img(results)
            return
        width, height = results["scale"]
        if self.keep_ratio:
            width, height = compute_keep_ratio_size(image.shape[1::-1], results["scale"])
        results.update(
            img=image.resize((height, width)),
            img_shape=(height, width),
            scale_factor=(width / image.shape[1], height / image.shape[0]),
            keep_ratio=self.keep_ratio,
        )


@TRANSFORMS.register_module()
class ShortSideResize(LazyResize):
    """Resizes with Pillow, as the official DETR code does. OpenCV's rounding alone changes AP.

    The long edge is rounded down, whereas MMDetection rounds it to the nearest integer.

    Args:
        scale: Two lengths in pixels, in any order. The short edge becomes the smaller one, unless
            the long edge would then exceed the larger one.
    """

    supports_lazy_inputs = True

    def __init__(self, scale: tuple[int, int]) -> None:
        super().__init__(scale, backend="pillow")

    def _resize_img(self, results: dict) -> None:
        results["scale"] = compute_short_edge_size(results["img"].shape[1::-1], results["scale"])
        # Pillow accepts only uint8, and PhotoMetricDistortion returns floats.
        if results["img"].dtype != np.uint8:
            results["img"] = results["img"].clip(0, 255).round().astype(np.uint8)
        super()._resize_img(results)


@TRANSFORMS.register_module()
class FitInside(LazyResize):
    """Resizes with Pillow to the largest size that fits inside `scale`, keeping the aspect ratio.

    Args:
        scale: The maximum (width, height), in pixels.
    """

    supports_lazy_inputs = True

    def __init__(self, scale: tuple[int, int]) -> None:
        super().__init__(scale, backend="pillow")

    def _resize_img(self, results: dict) -> None:
        results["scale"] = compute_fit_size(results["img"].shape[1::-1], results["scale"])
        super()._resize_img(results)
