import numpy as np
import PIL.Image
import pytest

from detr_plugins.data.transforms.resize import ShortSideResize


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [
        ((480, 640), (800, 1066)),
        ((640, 383), (1333, 798)),
        ((3000, 4000), (800, 1066)),
        ((9, 9), (800, 800)),
    ],
)
def test_short_side_resize_matches_official_detr(size, expected_size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    results = ShortSideResize((1333, 800))({"img": pixels})
    assert results["img_shape"] == expected_size
    assert results["scale_factor"] == (expected_size[1] / size[1], expected_size[0] / size[0])
    expected_image = PIL.Image.fromarray(pixels).resize(expected_size[::-1], PIL.Image.BILINEAR)
    assert np.array_equal(results["img"], np.asarray(expected_image))
