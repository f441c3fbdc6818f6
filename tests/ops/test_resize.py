import cv2
import numpy as np
import PIL.Image
import pytest
import torch

from detr_plugins.ops.resize import (
    as_pixel_tensor,
    fits_device_resize,
    resize_on_device,
    resize_on_host,
)


def generate_cases():
    """Yield noise, also in black and white or as an unusual view, and a target height and width."""
    random = np.random.default_rng(0)
    for index in range(150):
        lengths = random.choice([1, 2, *random.integers(3, 200, 8)], 4).tolist()
        pixels = random.integers(256, size=(*lengths[:2], 3), dtype=np.uint8)
        read_only = np.broadcast_to(pixels, pixels.shape)
        variants = [pixels, pixels // 128 * 255, pixels[::-1, :, ::-1], pixels[:, ::2], read_only]
        yield variants[index % len(variants)], tuple(lengths[2:])


@pytest.mark.filterwarnings("error")
def test_resizes_are_within_one_level_of_pillow_and_opencv():
    for pixels, size in generate_cases():
        pillow_pixels = PIL.Image.fromarray(pixels).resize(
            size[::-1], PIL.Image.Resampling.BILINEAR
        )
        tensor = as_pixel_tensor(pixels)
        pairs = [(resize_on_host(pixels, size), pillow_pixels)]
        if fits_device_resize(pixels.shape[:2], size):
            references = {True: pillow_pixels, False: cv2.resize(pixels, size[::-1])}
            for antialias, expected in references.items():
                pairs.append((resize_on_device(tensor, size, antialias).permute(1, 2, 0), expected))
        for actual, expected in pairs:
            assert torch.as_tensor(actual).dtype == torch.uint8
            np.testing.assert_allclose(np.asarray(actual), np.asarray(expected).astype(int), atol=1)


def test_device_resize_excludes_huge_images_and_extreme_reductions():
    assert fits_device_resize((4320, 7680), (384, 384))
    assert not fits_device_resize((10_000, 10_000), (800, 800))
    assert not fits_device_resize((100, 40_000), (384, 384))
