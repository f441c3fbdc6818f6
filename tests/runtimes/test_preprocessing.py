import numpy as np
import pytest

from detr_plugins.image.resize_sizes import is_simple_resize
from detr_plugins.runtimes.preprocessing import ImagePreprocessor, _build_mmdet_pipeline

RESIZE_STEPS = [
    {"type": "ShortSideResize"},
    {"type": "FitInside"},
    {"type": "Resize"},
    {"type": "Resize", "keep_ratio": True},
    {"type": "mmdet.Resize", "keep_ratio": True, "backend": "pillow"},
    {"type": "Resize", "keep_ratio": False, "backend": "pillow", "interpolation": "bilinear"},
]


@pytest.mark.parametrize("step", RESIZE_STEPS, ids=str)
def test_simple_resize_equals_mmdet_transform(step):
    random = np.random.default_rng(0)
    for _ in range(20):
        steps = [{**step, "scale": tuple(random.integers(20, 200, 2).tolist())}]
        image = random.integers(256, size=(*random.integers(30, 300, 2), 3), dtype=np.uint8)
        assert is_simple_resize(steps)
        actual = ImagePreprocessor(steps)(image)
        expected_pixels, expected_scale_factor = _build_mmdet_pipeline(steps)(image)
        np.testing.assert_array_equal(actual.pixels.transpose(1, 2, 0), expected_pixels)
        assert actual.scale_factor == pytest.approx(expected_scale_factor)


def test_other_steps_use_mmdet_pipeline():
    resize = {"type": "Resize", "scale": (8, 4), "interpolation": "nearest"}
    pad = {"type": "Pad", "size": (9, 6)}
    image = np.full((2, 4, 3), 7, np.uint8)
    for steps, expected_shape in (([resize], (3, 4, 8)), ([resize, pad], (3, 6, 9))):
        assert not is_simple_resize(steps)
        assert ImagePreprocessor(steps)(image).pixels.shape == expected_shape
