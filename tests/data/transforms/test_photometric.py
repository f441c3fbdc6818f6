import numpy as np
import PIL.Image
from torchvision.transforms import v2

from detr_plugins.data.transforms.lazy_image import LazyImage
from detr_plugins.data.transforms.photometric import build_color_ops

from .samples import compute_abs_error, make_smooth_image


def test_color_ops_match_torchvision_within_a_crop():
    transform = v2.RandomPhotometricDistort()
    pixels = make_smooth_image(96, 128)
    pixels[:48] //= 4  # Contrast depends on the full image's mean, which is far from the crop's.
    pil_image = PIL.Image.fromarray(pixels[..., ::-1])
    for _ in range(40):
        params = transform.make_params([pil_image])
        image = LazyImage.from_array(pixels).add_color_ops(build_color_ops(params))
        actual = image[50:, 20:90].materialize()
        expected = np.asarray(transform.transform(pil_image, params))[50:, 20:90, ::-1]
        # OpenCV quantizes hues to 2°, and Pillow to 1.4°.
        max_mean_error = 1 if params["hue_factor"] is None else 3
        assert compute_abs_error(actual, expected).mean() < max_mean_error
