import cv2
import numpy as np

from detr_plugins.structures.rle import (
    MaskCrop,
    crop_mask,
    decode_mask_crop,
    encode_dense_mask,
    encode_mask_crop,
)


def test_mask_crop_encoding_and_decoding_match_pycocotools():
    for seed in range(300):
        generator = np.random.default_rng(seed)
        size = tuple(generator.integers(1, 8, 2).tolist())
        top, left = (int(generator.integers(length) * generator.integers(2)) for length in size)
        mask = np.zeros(size, bool)
        region = mask[top:, left:]
        region[:] = generator.random(region.shape) < generator.choice([0, 0.2, 0.8, 1])
        assert encode_mask_crop(MaskCrop(left, top, region), size) == encode_dense_mask(mask)

        x, y, pixels = decode_mask_crop(encode_dense_mask(mask))
        height, width = pixels.shape
        assert (x, y, width, height) == cv2.boundingRect(mask.view(np.uint8))
        assert np.array_equal(pixels, mask[y : y + height, x : x + width])

        crop = crop_mask(mask)
        assert (crop.left, crop.top) == (x, y)
        assert np.array_equal(crop.pixels, pixels)
        assert np.array_equal(mask[crop.window], pixels)
