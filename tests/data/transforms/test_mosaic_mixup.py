"""DEIM's transforms keep annotations aligned with the image, and follow its schedule."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from mmdet.registry import DATASETS
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import pseudo_collate
from mmengine.logging import MMLogger

from detr_plugins.configuration.configs import load_config
from detr_plugins.data.transforms.augmentations import TorchvisionTransform
from detr_plugins.data.transforms.mosaic_mixup import BlendMixUp, GridMosaic
from detr_plugins.training.augmentation_schedule import ClosingEpochsHook


def make_sample(label, height, width):
    """Draw one rectangle in the color channel `label`. Label 2 is flagged as ignored."""
    box = [width // 4, height // 4, width // 2, height - 9]
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2], label] = 250
    return {
        "img": image,
        "gt_bboxes": HorizontalBoxes(np.array([box], np.float32)),
        "gt_bboxes_labels": np.array([label]),
        "gt_ignore_flags": np.array([label == 2]),
        "gt_masks": BitmapMasks(image[None, ..., label] // 250, height, width),
    }


def assert_annotations_aligned(results, foreground_threshold):
    image = results["img"]
    labels = results["gt_bboxes_labels"]
    assert (results["gt_ignore_flags"] == (labels == 2)).all()
    for label in range(3):
        class_mask = results["gt_masks"].masks[labels == label].any(0)
        mismatches = (class_mask != (image[..., label] > foreground_threshold)).astype(np.uint8)
        # The erosion tolerates one pixel along the edges.
        assert not cv2.erode(mismatches, np.ones((2, 2)), borderValue=0).any()
    for mask, box in zip(results["gt_masks"], results["gt_bboxes"].numpy(), strict=True):
        left, top, width, height = cv2.boundingRect(mask)
        is_unclipped = (box[:2] > 0).all() and (box[2:] < image.shape[1::-1]).all()
        assert not is_unclipped or np.abs(box - [left, top, left + width, top + height]).max() < 1.6


def test_mosaic_aligns_the_objects_of_four_images():
    np.random.seed(0)
    mosaic = GridMosaic(scale=60, prob=1)
    object_counts = []
    class_counts = []
    for index in range(30):
        results = mosaic(make_sample(index % 3, *np.random.randint(90, 200, 2)))
        assert_annotations_aligned(results, 125)
        assert min(results["img_shape"]) >= 120
        object_counts.append(len(results["gt_bboxes"]))
        class_counts.append(len(set(results["gt_bboxes_labels"])))
    assert max(object_counts) == 4
    assert max(class_counts) == 3
    assert TorchvisionTransform("RandomZoomOut", p=1, on_mosaics=False)({"is_mosaic": True})


@pytest.mark.parametrize("size", [(80, 120), (150, 70)])
def test_mix_up_blends_with_the_previous_unblended_image(size):
    np.random.seed(0)
    mix_up = BlendMixUp(prob=1)
    assert mix_up(make_sample(0, 80, 120))["img"].max() == 250
    mix_up(make_sample(1, 80, 120))
    results = mix_up(make_sample(2, *size))
    assert results["gt_bboxes_labels"].tolist() == [2, 1]
    first_intensity, previous_intensity, current_intensity = results["img"].max((0, 1)).tolist()
    assert first_intensity == 0
    assert abs(previous_intensity + current_intensity - 250) <= 1
    assert 112 <= current_intensity <= 138
    assert_annotations_aligned(results, 62)


def test_deim_schedule_has_four_augmentation_stages(shapes):
    config = load_config("deim_dfine_l")
    dataset = DATASETS.build({**config.train_dataloader.dataset, "default_root": str(shapes)})
    loader = SimpleNamespace(dataset=dataset, collate_fn=pseudo_collate)
    runner = SimpleNamespace(
        max_epochs=58,
        train_loop=SimpleNamespace(dataloader=loader),
        logger=MMLogger.get_current_instance(),
    )
    settings = {**config.default_hooks.closing, "from_best": False}
    del settings["type"]
    hook = ClosingEpochsHook(**settings)
    strong_types = {TorchvisionTransform, GridMosaic, BlendMixUp}
    restart_epochs = []
    active_types = []
    for runner.epoch in range(58):
        loader._iterator = "running"
        hook.before_train_epoch(runner)
        active_types.append(
            strong_types & set(map(type, dataset.pipeline.transforms[0].transforms))
        )
        if loader._iterator is None:
            restart_epochs.append(runner.epoch)
            assert all(dataset[index]["inputs"].shape == (3, 640, 640) for index in range(4))
    assert restart_epochs == [0, 4, 29, 50]
    expected_types = 4 * [set()] + 25 * [strong_types] + 21 * [{TorchvisionTransform}] + 8 * [set()]
    assert active_types == expected_types
