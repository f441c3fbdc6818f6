import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from pycocotools import mask as mask_utils

from detr_plugins.image.decode import probe_image, read_image
from detr_plugins.image.exif import (
    invert_orientation,
    orient_pixels,
    orient_size,
    orient_xywh_boxes,
)
from detr_plugins.structures.rle import encode_mask, orient_mask

ORIENTATION_TAG = 0x0112


@pytest.mark.parametrize("orientation", range(1, 9))
def test_oriented_pixels_boxes_and_masks_match_pillow(orientation):
    rgb = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)
    image = PIL.Image.fromarray(rgb)
    image.getexif()[ORIENTATION_TAG] = orientation
    assert np.array_equal(orient_pixels(rgb, orientation), PIL.ImageOps.exif_transpose(image))

    mask = np.zeros((24, 40), np.uint8)
    mask[2:7, 10:30] = 1
    oriented_mask = np.ascontiguousarray(orient_pixels(mask, orientation))
    oriented_size = orient_size((24, 40), orientation)
    oriented_boxes = orient_xywh_boxes(np.array([[10, 2, 20, 5]]), orientation, oriented_size)
    assert oriented_boxes.tolist() == [list(cv2.boundingRect(oriented_mask))]
    polygons = [[10, 2, 30, 2, 30, 7, 10, 7]]
    for segmentation in (polygons, mask_utils.encode(np.asfortranarray(mask))):
        rle = encode_mask(orient_mask(segmentation, orientation, oriented_size), oriented_size)
        assert np.array_equal(mask_utils.decode(rle), oriented_mask)
    assert np.array_equal(orient_pixels(oriented_mask, invert_orientation(orientation)), mask)


def move_exif_chunk_to_end(png_path):
    content = png_path.read_bytes()
    start = content.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(content[start : start + 4], "big")
    png_path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])


@pytest.mark.parametrize("suffix", ["avif", "xmp.jpg", "trailing.png", "tif", "webp"])
def test_orientation_is_read_from_every_metadata_location(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    if path.suffix not in PIL.Image.registered_extensions():
        pytest.skip(f"This Pillow build cannot write {path.suffix}.")
    stored_pixels = np.zeros((32, 64, 3), np.uint8)
    stored_pixels[:16, :16] = 255
    exif = PIL.Image.Exif()
    exif[ORIENTATION_TAG] = 6
    metadata = {"xmp": b'<x tiff:Orientation="6"/>'} if suffix == "xmp.jpg" else {"exif": exif}
    PIL.Image.fromarray(stored_pixels).save(path, **metadata)
    if suffix == "trailing.png":
        move_exif_chunk_to_end(path)
    info = probe_image(path)
    assert orient_size(info.size, info.orientation) == (64, 32)
    assert abs(read_image(path)[..., ::-1].astype(int) - np.rot90(stored_pixels, -1)).mean() < 3
