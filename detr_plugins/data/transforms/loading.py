"""Transforms that load images and panoptic masks."""

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ...errors import InputError
from ...image.decode import read_image, read_segment_ids

_DECODER_NAMES = (None, "pillow", "cv2")


@TRANSFORMS.register_module()
class LoadLabelledImage(BaseTransform):
    """Replaces `LoadImageFromFile` with this package's decoder, which applies the EXIF orientation.

    Args:
        to_float32: Whether to return float32 pixels instead of uint8.
        backend_args: None or `dict(backend='local')`. Any other file backend is rejected.
        imdecode_backend: 'pillow', or MMDetection's default 'cv2', for which Pillow decodes too.
            Any other decoder is rejected.
    """

    def __init__(
        self,
        to_float32: bool = False,
        backend_args: dict | None = None,
        imdecode_backend: str | None = "pillow",
    ) -> None:
        if backend_args and backend_args != {"backend": "local"}:
            raise InputError(
                f"backend_args={backend_args} is not supported: this package's data set reads only "
                "local files. Set backend_args=None."
            )
        if imdecode_backend not in _DECODER_NAMES:
            raise InputError(
                f"imdecode_backend={imdecode_backend!r} is not supported: training and prediction "
                "share one decoder, which uses Pillow. Omit imdecode_backend."
            )
        self.dtype = np.float32 if to_float32 else np.uint8

    def transform(self, results: dict) -> dict:
        pixels = read_image(results["img_path"], results.get("pixel_range"))
        pixels = pixels.astype(self.dtype, copy=False)
        results.update(img=pixels, img_shape=pixels.shape[:2], ori_shape=pixels.shape[:2])
        return results


@TRANSFORMS.register_module()
class LoadSegments(LoadAnnotations):
    """Loads the boxes and labels of thing and stuff segments, and their masks from a panoptic PNG."""

    supports_lazy_inputs = True

    def __init__(self) -> None:
        super().__init__(with_mask=True)

    def _load_masks(self, results: dict) -> None:
        segments = [instance["mask"] for instance in results.get("instances", [])]
        masks = []
        if segments:
            segment_ids = read_segment_ids(segments[0].png, segments[0].orientation)
            masks = [(segment_ids == segment.id).astype(np.uint8) for segment in segments]
        results["gt_masks"] = BitmapMasks(masks, *results["ori_shape"])
