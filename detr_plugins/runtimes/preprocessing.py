"""Resizes a decoded image to a model's input. The common resizes do not import MMDetection."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import PIL.Image

from ..errors import InputError, summarize_error
from ..image.decoded_image import DecodedImage
from ..image.resize_sizes import compute_resized_size, is_antialiased, is_simple_resize
from .engine import EngineInput, PreprocessedImage, TensorEngine, UnresizedImage

type ResizeResult = tuple[np.ndarray, tuple[float, float]]  # The image, and its x and y scale.
type ResizeFunction = Callable[[np.ndarray, tuple[int, int]], np.ndarray]

_MAX_SAFE_ASPECT_RATIO = 16  # Up to this, no resize reduces the short edge to zero pixels.


def resize_with_pillow(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize (height, width, 3) uint8 `pixels` to the height and width in `size`."""
    return np.asarray(PIL.Image.fromarray(pixels).resize(size[::-1], PIL.Image.Resampling.BILINEAR))


def _build_mmdet_pipeline(steps: Sequence[dict]) -> Callable[[np.ndarray], ResizeResult]:
    from mmengine import DefaultScope
    from mmengine.dataset import Compose

    with DefaultScope.overwrite_default_scope("mmdet"):
        pipeline = Compose(list(steps))

    def run_pipeline(bgr: np.ndarray) -> ResizeResult:
        results = pipeline({"img": bgr, "img_shape": bgr.shape[:2], "ori_shape": bgr.shape[:2]})
        return results["img"], results.get("scale_factor", (1, 1))

    return run_pipeline


def _make_resize_error(name: object, size: tuple[int, int], cause: str) -> InputError:
    if max(size) > _MAX_SAFE_ASPECT_RATIO * min(size):
        cause = "at the model's size, its short side would be less than a pixel"
    return InputError(f"{name} of {size[1]}×{size[0]} cannot be resized: {cause}.")


class ImagePreprocessor:
    """Applies the transform configs `steps`. `resize_antialiased` may replace Pillow's filter."""

    def __init__(
        self, steps: Sequence[dict], resize_antialiased: ResizeFunction = resize_with_pillow
    ) -> None:
        self._steps = steps
        self._pipeline = None if is_simple_resize(steps) else _build_mmdet_pipeline(steps)
        self._resize_antialiased = resize_antialiased

    def __call__(self, bgr: np.ndarray, name: object = "An image") -> PreprocessedImage:
        """Resize (height, width, 3) BGR pixels on the host. `name` identifies them in errors."""
        return self._preprocess_on_host(DecodedImage(bgr, is_bgr=True), name)

    def prepare_input(
        self, image: DecodedImage, name: object, engine: TensorEngine | None
    ) -> EngineInput:
        """Return `image` unresized if `engine` resizes it on its device, and else resized."""
        if engine is not None and self._pipeline is None:
            unresized = self._make_unresized_image(image, name)
            if engine.can_resize(unresized):
                return unresized
        return self._preprocess_on_host(image.to_host(), name)

    def _make_unresized_image(self, image: DecodedImage, name: object) -> UnresizedImage:
        (step,) = self._steps
        width, height = compute_resized_size(step, image.size[::-1])
        if min(width, height) < 1:
            raise _make_resize_error(name, image.size, f"the result would be {width}×{height}")
        return UnresizedImage(image, (height, width), is_antialiased(step))

    def _preprocess_on_host(self, image: DecodedImage, name: object) -> PreprocessedImage:
        if self._pipeline is not None:
            try:
                resized, scale_factor = self._pipeline(image.copy_bgr())
            except (ValueError, cv2.error) as error:
                raise _make_resize_error(name, image.size, summarize_error(error)) from error
            return PreprocessedImage(np.stack(cv2.split(resized)), image.size, scale_factor)
        unresized = self._make_unresized_image(image, name)
        if unresized.antialias:
            resized = self._resize_antialiased(image.pixels, unresized.input_size)
        else:
            resized = cv2.resize(image.pixels, unresized.input_size[::-1])
        planes = cv2.split(resized)
        bgr_planes = np.stack(planes if image.is_bgr else planes[::-1])
        return PreprocessedImage(bgr_planes, image.size, unresized.scale_factor)
