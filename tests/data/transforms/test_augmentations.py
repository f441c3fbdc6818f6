"""The augmentations keep boxes and masks aligned with the image."""

import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.hooks import Hook

from detr_plugins import train
from detr_plugins.configuration.configs import load_config
from detr_plugins.data.transforms.augmentations import LargeScaleJitter, resizing_collate
from detr_plugins.data.transforms.lazy_pipeline import LazyPipeline
from tools.toys import make_tiny_config

from ...support.models import make_batch
from ...support.runs import build_runner, make_run_config

XYXY = np.array([[10, 20, 50, 60], [100, 70, 150, 110]], np.float32)
TORCHVISION_SETTINGS = {
    "RandomZoomOut": {"p": 1},
    "RandomIoUCrop": {},
    "RandomRotation": {"degrees": 40},
    "RandomResizedCrop": {"size": (90, 70)},
    "RandomVerticalFlip": {"p": 1},
    "ColorJitter": {"brightness": 0.2},
    "RandomPhotometricDistort": {"p": 1, "brightness": (0.9, 1), "contrast": (0.9, 1)},
}


def make_sample(object_count=2, with_masks=True):
    """Draw white objects on black, so that the image shows where the masks must be."""
    masks = np.zeros((object_count, 120, 160), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, XYXY.astype(int), strict=False):
        mask[top:bottom, left:right] = 1
    sample = {
        "img": np.dstack([255 * masks.max(0, initial=0)] * 3),
        "img_shape": (120, 160),
        "gt_bboxes": HorizontalBoxes(torch.tensor(XYXY[:object_count])),
        "gt_bboxes_labels": np.arange(object_count),
        "gt_ignore_flags": np.zeros(object_count, bool),
    }
    if with_masks:
        sample["gt_masks"] = BitmapMasks(masks, 120, 160)
    return sample


@pytest.mark.parametrize("pipeline_type", [Compose, LazyPipeline])
@pytest.mark.parametrize("name", TORCHVISION_SETTINGS)
def test_torchvision_transform_keeps_masks_aligned(name, pipeline_type):
    np.random.seed(0)
    config = {"type": "TorchvisionTransform", "name": name, **TORCHVISION_SETTINGS[name]}
    pipeline = pipeline_type([config])
    for object_count in (2, 2, 2, 1, 0):
        results = pipeline(make_sample(object_count))
        masks = results["gt_masks"].masks
        is_white = results["img"][..., 0] > 128
        assert masks.shape == (object_count, *is_white.shape)
        assert (masks.any(0) != is_white).sum() <= 0.1 * is_white.sum()


@pytest.mark.parametrize("keep_vanished", [False, True])
def test_large_scale_jitter_keeps_masks_and_boxes_aligned(keep_vanished):
    np.random.seed(0)
    object_counts = set()
    padding_flags = set()
    for _ in range(40):
        results = LargeScaleJitter((128, 96), (0.5, 4), keep_vanished)(make_sample())
        masks = results["gt_masks"].masks.astype(bool)
        gray = results["img"][..., 0]
        assert gray.shape == (96, 128)
        assert (masks.any(0) == (gray > 128)).mean() > 0.98
        boxes = results["gt_bboxes"].tensor.int().tolist()
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            box_area = (right - left) * (bottom - top)
            assert mask.sum() == box_area == mask[top:bottom, left:right].sum()
        object_counts.add(len(results["gt_bboxes_labels"]))
        padding_flags.add(gray[-1, -1] == 128)
    assert padding_flags == {False, True}
    if keep_vanished:
        assert object_counts == {2}
    else:
        assert {1, 2} <= object_counts


def test_rt_detr_pipeline_and_resizing_collate_keep_boxes_aligned():
    np.random.seed(0)
    configs = load_config("rtdetr_v2_r50").train_pipeline[3:]
    pipeline = Compose([{**config, "_scope_": "mmdet"} for config in configs])
    edges = set()
    for _ in range(25):
        batch = resizing_collate([pipeline(make_sample(with_masks=False)) for _ in range(2)])
        (edge,) = {length for image in batch["inputs"] for length in image.shape[1:]}
        edges.add(edge)
        for image, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
            assert sample.img_shape == (edge, edge)
            boxes = sample.gt_instances.bboxes.tensor.round().int().tolist()
            for left, top, right, bottom in boxes:
                assert image[:, top:bottom, left:right].float().mean() > 220
    assert len(edges) > 5
    assert edges <= set(range(480, 801, 32))


def test_resizing_collate_produces_every_rf_detr_size_with_masks():
    np.random.seed(0)
    settings = load_config("rf_detr_seg_nano").train_dataloader.collate_fn
    settings.pop("type")
    heights = set()
    for _ in range(60):
        sample = {key: values[0] for key, values in make_batch([(372, 372)], [1]).items()}
        instances = sample["data_samples"].gt_instances
        instances.bboxes = HorizontalBoxes(instances.bboxes)
        batch = resizing_collate([sample], multiple=12, **settings)
        instances = batch["data_samples"][0].gt_instances
        assert instances.masks.masks.shape[1:] == batch["inputs"][0].shape[1:]
        mask_boxes = instances.masks.get_bboxes("hbox").numpy()
        assert np.abs(mask_boxes - instances.bboxes.numpy()).max() < 1.6
        heights.add(instances.masks.height)
    assert sorted(heights) == list(range(252, 373, 12))


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_dfine_closing_epoch_is_unaugmented_and_loads_best_checkpoint(
    num_workers, shapes, tmp_path, log_messages
):
    unaugmented_flags = {0: [], 1: []}  # By epoch.

    class RecordingHook(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch):
            for image in data_batch["inputs"]:
                is_unaugmented = image.shape[1:] in ((64, 96), (96, 77)) and image.amin() > 0
                unaugmented_flags[runner.epoch].append(is_unaugmented)

    options = {"default_hooks.closing.start": 0.5, "train_dataloader.num_workers": num_workers}
    runner = build_runner(make_run_config("dfine_s", shapes, tmp_path, 2, **options))
    runner.register_hook(RecordingHook())
    runner.train()
    assert not all(unaugmented_flags[0])
    assert unaugmented_flags[1] == [True] * 8
    assert any("best.pth" in line and line.startswith("Loaded") for line in log_messages)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask_dino_r50", "mask_dino_r50_panoptic"])
def test_mask_dino_trains_with_large_scale_jitter(name, shapes, tmp_path):
    arguments = {"epochs": 1, "size": 125, "options": {"recipe.augment": True}}
    trained = train(make_tiny_config(name), shapes, work_dir=tmp_path, **arguments)
    assert {"coco/segm_mAP", "coco_panoptic/PQ"} & set(trained.validation)
    jitter = load_config(next(tmp_path.glob("*.py"))).train_dataloader.dataset.pipeline[3]
    assert jitter == {**jitter, "type": "LargeScaleJitter", "scale": (123, 123)}
