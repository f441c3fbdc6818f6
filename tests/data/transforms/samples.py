"""Images, samples and transform configs for the tests of the transforms."""

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from detr_plugins.structures.rle import as_json_rle

LOAD_IMAGE = {"type": "LoadLabelledImage"}
LOAD_BOXES = {"type": "LoadAnnotations"}
LOAD_MASKS = {"type": "LoadAnnotations", "with_mask": True}


def make_smooth_image(height, width):
    coarse_image = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return cv2.resize(coarse_image, (width, height), interpolation=cv2.INTER_CUBIC)


def compute_abs_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float))


def make_data_info(path, has_crowd=False):
    """Return three objects for a 240×320 image: two polygons, one out of bounds, and an RLE."""
    ring = np.zeros((240, 320), np.uint8, order="F")
    ring[100:200, 30:130] = 1
    ring[130:170, 60:100] = 0
    masks = [
        [[20.3, 10.8, 150.5, 30.1, 60.7, 90.2], [160.0, 20.0, 190.0, 20.0, 170.0, 60.0]],
        [[200.0, 120.5, 330.0, 100.0, 310.2, 250.0]],
        as_json_rle(mask_utils.encode(ring)),
    ]
    boxes = [[20, 10, 190, 90], [200, 100, 320, 240], [30, 100, 130, 200]]
    instances = [
        {
            "bbox": box,
            "bbox_label": label,
            "ignore_flag": int(has_crowd and label == 2),
            "mask": mask,
        }
        for label, (box, mask) in enumerate(zip(boxes, masks, strict=True))
    ]
    return {"img_path": str(path), "instances": instances}
