import cv2
import numpy as np
import pytest
from pycocotools import mask as mask_utils

from detr_plugins.structures.polygons import as_editable_segmentation, iterate_mask_crops
from detr_plugins.structures.rle import encode_dense_mask, encode_mask

MAX_VERTICES = 24


@pytest.mark.parametrize("radius", [2, 20, 90])
def test_editable_polygons_have_high_iou_and_few_vertices(radius):
    mask = np.zeros((200, 400), np.uint8)
    for center in ((100, 100), (300, 100)):
        cv2.circle(mask, center, radius, color=1, thickness=cv2.FILLED)
    rle = encode_dense_mask(mask)
    polygons = as_editable_segmentation(rle)
    assert [len(polygon) <= 2 * MAX_VERTICES for polygon in polygons] == [True, True]
    assert mask_utils.iou([encode_mask(polygons, mask.shape)], [rle], [0]) >= 0.95


def test_mask_with_large_hole_stays_rle():
    mask = cv2.circle(np.zeros((99, 99), np.uint8), (50, 50), 30, color=1, thickness=9)
    rle = encode_dense_mask(mask)
    assert as_editable_segmentation(rle) == rle


def test_iterate_mask_crops_skips_invalid_masks():
    invalid_masks = ["none", {"counts": "0o", "size": [9, 9]}, {"counts": [3]}, [["a"] * 6], 7]
    square = [[0, 0, 4, 0, 4, 4, 0, 4]]
    crops = iterate_mask_crops(enumerate([*invalid_masks, square]), (9, 9))
    assert [(label, crop.pixels.sum()) for label, crop in crops] == [(5, 16)]
