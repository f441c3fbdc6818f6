import numpy as np

from detr_plugins.data.transforms.lazy_image import LazyImage

from .samples import make_smooth_image


def test_random_flips_crops_and_padding_match_numpy():
    rng = np.random.default_rng(0)
    for _ in range(150):
        expected = make_smooth_image(*rng.integers(1, 60, 2))
        image = LazyImage.from_array(expected)
        for operation in rng.choice(["flip", "crop", "pad"], size=5):
            if operation == "flip":
                axis = rng.integers(2)
                image = np.flip(image, axis)
                expected = np.flip(expected, axis)
            elif operation == "crop":
                top, left = rng.integers(expected.shape[:2])
                window = np.s_[top : top + rng.integers(1, 60), left : left + rng.integers(1, 60)]
                image = image[window]
                expected = expected[window]
            else:
                left, top, right, bottom = rng.integers(9, size=4)
                fill = rng.integers(2)
                image = image.pad([left, top, right, bottom], [fill] * 3)
                pad_widths = [(top, bottom), (left, right), (0, 0)]
                expected = np.pad(expected, pad_widths, constant_values=fill)
        assert np.array_equal(image.materialize(), expected)
        size = tuple(rng.integers(1, 90, 2).tolist())
        assert image.resize(size).materialize().shape == (*size, 3)
