"""The lazy implementations of torchvision's transforms match the originals."""

import numpy as np
import PIL.Image
import pytest
import torch
from mmdet.structures.bbox import HorizontalBoxes
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from detr_plugins.configuration.configs import load_config
from detr_plugins.configuration.image_sizes import rescale_lengths
from detr_plugins.data.transforms.augmentations import TorchvisionTransform
from detr_plugins.data.transforms.lazy_image import LazyImage
from detr_plugins.data.transforms.lazy_pipeline import LazyPipeline

from .samples import LOAD_BOXES, LOAD_IMAGE, compute_abs_error, make_data_info


def compute_statistics(boxes, pixels):
    """Return the box count, the first box as xywh, and the fraction of pixels that are padding."""
    left, top, right, bottom = boxes[0].tolist()
    padding_fraction = (pixels.max(2) < 9).mean().round(1)
    return [len(boxes), left, top, right - left, bottom - top, padding_fraction]


@pytest.mark.slow
def test_dfine_pipeline_has_the_distribution_of_the_official_one():
    xyxy = torch.tensor([[8.0, 12, 88, 80], [60, 4, 124, 60], [100, 72, 116, 92]])
    pixels = np.full((96, 128, 3), 200, np.uint8)
    pipeline = LazyPipeline(rescale_lengths(load_config("dfine_s").train_pipeline[2:-1], 0.1))
    official_pipeline = v2.Compose(
        [
            v2.RandomPhotometricDistort(p=0.5),
            v2.RandomZoomOut(fill=0),
            v2.RandomApply([v2.RandomIoUCrop()], p=0.8),
            v2.RandomHorizontalFlip(),
            v2.Resize((64, 64)),
            v2.SanitizeBoundingBoxes(min_size=1, labels_getter=None),
        ]
    )
    actual = []
    expected = []
    np.random.seed(0)
    for _ in range(800):
        sample = pipeline({"img": pixels, "gt_bboxes": HorizontalBoxes(xyxy)})
        actual.append(compute_statistics(sample["gt_bboxes"].tensor, sample["img"]))
        boxes = BoundingBoxes(xyxy.clone(), format="XYXY", canvas_size=(96, 128))
        image, boxes = official_pipeline(PIL.Image.fromarray(pixels), boxes)
        expected.append(compute_statistics(boxes, np.asarray(image)))
    assert ks_2samp(np.round(actual, 3), np.round(expected, 3), method="asymp").pvalue.min() > 0.005


@pytest.mark.parametrize("min_iou", [0.0, 0.5])
def test_iou_crop_has_the_distribution_of_torchvision(min_iou):
    xyxy = torch.tensor([[4.0, 6, 44, 40], [30, 2, 62, 30], [50, 36, 58, 46]])
    transform = TorchvisionTransform("RandomIoUCrop", sampler_options=[min_iou])
    pil_image = PIL.Image.new("RGB", (64, 48))
    actual = []
    expected = []
    np.random.seed(0)
    for _ in range(300):
        sample = transform({"img": LazyImage.from_array(np.asarray(pil_image)), "gt_bboxes": xyxy})
        actual.append([*sample["img_shape"], *sample["gt_bboxes"].tensor.flatten().tolist()])
        boxes = BoundingBoxes(xyxy, format="XYXY", canvas_size=(48, 64))
        image, boxes = transform.v2_transform(pil_image, boxes)
        expected.append([*image.size[::-1], *boxes.flatten().tolist()])
    assert ks_2samp(actual, expected, method="asymp").pvalue.min() > 0.005


@pytest.mark.parametrize("distorts_first", [True, False])
def test_padding_and_color_ops_apply_in_pipeline_order(distorts_first, jpeg_path):
    zoom = {"type": "TorchvisionTransform", "name": "RandomZoomOut", "p": 1, "side_range": (1, 2)}
    distort = {"type": "TorchvisionTransform", "name": "RandomPhotometricDistort", "p": 1}
    zooms = [{**zoom, "fill": (200, 90, 30)}, {**zoom, "fill": 60}]
    configs = [distort, *zooms] if distorts_first else [*zooms, distort]
    pipeline = LazyPipeline([LOAD_IMAGE, LOAD_BOXES, *configs])
    v2_transforms = [transform.v2_transform for transform in pipeline.transforms[2:]]
    for seed in range(3):
        torch.manual_seed(seed)
        actual = pipeline(make_data_info(jpeg_path))["img"]
        torch.manual_seed(seed)
        expected = PIL.Image.open(jpeg_path)
        for transform in v2_transforms:
            expected = transform.transform(expected, transform.make_params([expected]))
        assert compute_abs_error(actual, np.asarray(expected)[..., ::-1]).mean() < 2.5
