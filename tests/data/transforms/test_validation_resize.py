import numpy as np
import pytest
from mmcv.transforms import Compose
from mmdet.structures.bbox import HorizontalBoxes

from detr_plugins.data.transforms.validation_resize import vectorize_resize
from detr_plugins.ops.resize import resize_on_host
from detr_plugins.runtimes.preprocessing import ImagePreprocessor

STEPS = [
    {"type": "ShortSideResize", "scale": (90, 50)},
    {"type": "FitInside", "scale": (70, 50)},
    {"type": "Resize", "scale": (64, 48), "backend": "pillow"},
    {"type": "mmdet.Resize", "scale": (64, 48), "backend": "pillow", "keep_ratio": True},
    {"type": "Resize", "scale": (64, 48), "keep_ratio": True},
]


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_validation_has_the_predictors_pixels_and_the_configs_geometry(step):
    image = np.random.default_rng(0).integers(256, size=(83, 121, 3), dtype=np.uint8)
    actual, expected = (
        Compose(steps)({"img": image, "gt_bboxes": HorizontalBoxes([[1, 2, 30, 40]])})
        for steps in (vectorize_resize([step]), [step])
    )
    predictor_input = ImagePreprocessor([step], resize_on_host)(image)
    np.testing.assert_array_equal(actual["img"].transpose(2, 0, 1), predictor_input.pixels)
    np.testing.assert_allclose(actual["img"], expected["img"].astype(int), atol=1)
    assert actual["img_shape"] == expected["img_shape"]
    assert actual["scale_factor"] == expected["scale_factor"]
    assert actual["gt_bboxes"].tensor.equal(expected["gt_bboxes"].tensor)
