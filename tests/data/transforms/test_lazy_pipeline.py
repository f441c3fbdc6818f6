"""`LazyPipeline` produces the same samples as running its transforms eagerly."""

import tracemalloc

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from mmcv.transforms import Compose
from mmdet.datasets.transforms import RandomFlip

from detr_plugins.configuration.configs import load_config
from detr_plugins.configuration.image_sizes import rescale_lengths
from detr_plugins.data.dataset import CocoFolderDataset
from detr_plugins.data.transforms import lazy_image
from detr_plugins.data.transforms.augmentations import LargeScaleJitter
from detr_plugins.data.transforms.lazy_pipeline import LazyPipeline
from detr_plugins.errors import InputError
from detr_plugins.image.decode import read_image, read_reduced_image
from detr_plugins.jobs.finetuning_resize import make_resize_augmentation

from .samples import (
    LOAD_BOXES,
    LOAD_IMAGE,
    LOAD_MASKS,
    compute_abs_error,
    make_data_info,
    make_smooth_image,
)

PACK = {"type": "PackDetInputs"}
FLIP = {"type": "RandomFlip", "prob": 0.75, "direction": ["horizontal", "vertical", "diagonal"]}
CROP = {"type": "RandomCrop", "crop_type": "relative_range", "crop_size": (0.3, 0.3)}
OPENCV_RESIZE = {"type": "Resize", "scale": (90, 70)}
RESIZE = {**OPENCV_RESIZE, "backend": "pillow"}


def run_with_seed(pipeline, path, seed):
    np.random.seed(seed)
    torch.manual_seed(seed)
    return pipeline(make_data_info(path, has_crowd=seed % 2 == 1))


@pytest.mark.parametrize(
    ("make_configs", "max_mean_error"),
    [
        (lambda: rescale_lengths(load_config("detr_r50").train_pipeline[2:-1], 0.25), 0.5),
        (lambda: rescale_lengths(load_config("mask_rcnn_dpt_tiny").train_pipeline[2:-1], 0.1), 0.5),
        (lambda: [FLIP, make_resize_augmentation(128, 96)], 2),
        (lambda: [FLIP, CROP, FLIP, {**RESIZE, "keep_ratio": True}, CROP, FLIP], 0.8),
        (lambda: [{"type": "RandomApply", "transforms": [CROP, {"type": "Invert"}]}, RESIZE], 0.5),
        (lambda: [FLIP, CROP, OPENCV_RESIZE, {"type": "Pad", "size": (96, 96)}], 0),
        (lambda: [FLIP, {"type": "PhotoMetricDistortion"}, {**CROP, "recompute_bbox": True}], 0),
    ],
    ids=["DETR", "DPT", "fine-tuning", "any order", "nested", "OpenCV resize", "float pixels"],
)
def test_lazy_pipeline_matches_eager_pipeline(make_configs, max_mean_error, jpeg_path):
    configs = [LOAD_IMAGE, LOAD_MASKS, *make_configs(), PACK]
    lazy_pipeline = LazyPipeline(configs)
    eager_pipeline = Compose(configs)
    for seed in range(10):
        actual = run_with_seed(lazy_pipeline, jpeg_path, seed)
        expected = run_with_seed(eager_pipeline, jpeg_path, seed)
        if expected is None:
            assert actual is None
            continue
        assert compute_abs_error(actual["inputs"], expected["inputs"]).mean() <= max_mean_error
        assert actual["data_samples"].metainfo == expected["data_samples"].metainfo
        for field in ("gt_instances", "ignored_instances"):
            actual_instances = actual["data_samples"].get(field)
            expected_instances = expected["data_samples"].get(field)
            assert torch.equal(actual_instances.bboxes.tensor, expected_instances.bboxes.tensor)
            assert torch.equal(actual_instances.labels, expected_instances.labels)
            assert np.array_equal(actual_instances.masks.masks, expected_instances.masks.masks)


def test_large_scale_jitter_matches_pillow_resize_and_crop(jpeg_path):
    jitter = {"type": "LargeScaleJitter", "scale": (96, 96)}
    pipeline = LazyPipeline([LOAD_IMAGE, LOAD_MASKS, jitter])
    original = Compose([LOAD_IMAGE, LOAD_MASKS])(make_data_info(jpeg_path))
    for seed in range(8):
        actual = run_with_seed(pipeline, jpeg_path, seed)
        np.random.seed(seed)
        factor = np.random.uniform(0.1, 2) * 96 / 320
        resized_wh = (np.array([320, 240]) * factor).round().astype(int)
        left, top = ((resized_wh - 96).clip(0) * np.random.rand()).round().astype(int).tolist()
        image = PIL.Image.fromarray(original["img"])
        image = image.resize(tuple(resized_wh), PIL.Image.Resampling.BILINEAR)
        expected_image = np.asarray(image)[top : top + 96, left : left + 96]
        height, width = expected_image.shape[:2]
        assert compute_abs_error(actual["img"][:height, :width], expected_image).mean() < 2
        for label, actual_mask in zip(actual["gt_bboxes_labels"], actual["gt_masks"], strict=True):
            mask = PIL.Image.fromarray(original["gt_masks"].masks[label])
            mask = mask.resize(tuple(resized_wh), PIL.Image.Resampling.NEAREST)
            expected_mask = np.asarray(mask.crop((left, top, left + 96, top + 96)))
            # Nearest-neighbor ties may round differently.
            assert compute_abs_error(actual_mask, expected_mask).mean() < 0.005
        assert torch.equal(actual["gt_bboxes"].tensor, actual["gt_masks"].get_bboxes("hbox").tensor)


def test_subclass_of_lazy_transform_receives_arrays(jpeg_path):
    image_types = []

    class RecordingFlip(RandomFlip):
        def transform(self, results):
            image_types.append(type(results["img"]))
            return results

    class RecordingJitter(LargeScaleJitter):
        transform = RecordingFlip.transform

    pipeline = LazyPipeline([LOAD_IMAGE, LOAD_MASKS])
    pipeline.transforms += [RecordingFlip(0.5), RecordingJitter()]
    pipeline(make_data_info(jpeg_path))
    assert image_types == [np.ndarray] * 2


@pytest.fixture
def decoded_sizes(monkeypatch):
    """The sizes at which JPEGs were decoded."""
    sizes = []

    def read_and_record_size(*arguments):
        image = read_reduced_image(*arguments)
        sizes.append(image.pixels.shape[:2])
        return image

    monkeypatch.setattr(lazy_image, "read_reduced_image", read_and_record_size)
    return sizes


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_jpeg_is_oriented_and_aligned(orientation, tmp_path, decoded_sizes):
    path = tmp_path / "oriented.jpg"
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(make_smooth_image(401, 481)).save(path, exif=exif, subsampling=0)
    sample = LazyPipeline([LOAD_IMAGE, {**RESIZE, "scale": (40, 40)}])({"img_path": str(path)})
    full_image = read_image(path)
    expected = PIL.Image.fromarray(full_image).resize((40, 40), PIL.Image.Resampling.BILINEAR)
    assert sample["ori_shape"] == full_image.shape[:2]
    assert sorted(decoded_sizes[0]) == [51, 61]
    assert compute_abs_error(sample["img"], np.asarray(expected)).mean() < 1.2


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.png", "RGBA"), ("a.png", "I;16")]
)
def test_lazy_loading_matches_read_image(name, mode, tmp_path):
    pixels = make_smooth_image(24, 32)
    if mode == "I;16":
        image = PIL.Image.fromarray(pixels[..., 0].astype(np.uint16) * 4)
    else:
        image = PIL.Image.fromarray(np.dstack([pixels, pixels[..., 0]])).convert(mode)
    path = str(tmp_path / name)
    image.save(path)
    sample = LazyPipeline([LOAD_IMAGE])({"img_path": path, "pixel_range": (0, 4095)})
    assert np.array_equal(sample["img"], read_image(path, (0, 4095)))


def test_truncated_jpeg_raises_error_with_its_path(jpeg_path, tmp_path):
    path = tmp_path / "cut.jpg"
    path.write_bytes(jpeg_path.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        LazyPipeline([LOAD_IMAGE, RESIZE])({"img_path": str(path)})


def test_dfine_pipeline_decodes_once_at_low_resolution_and_aligns_boxes(tmp_path, decoded_sizes):
    pixels = np.zeros((1001, 1503, 3), np.uint8)
    pixels[300:800, 400:1100] = 255
    path = str(tmp_path / "large.jpg")
    cv2.imwrite(path, pixels)
    configs = rescale_lengths(load_config("dfine_s").train_pipeline[3:-1], 0.1)
    pipeline = LazyPipeline([LOAD_IMAGE, LOAD_BOXES, *configs])
    instance = {"bbox": [400, 300, 1100, 800], "bbox_label": 0, "ignore_flag": 0}
    np.random.seed(0)
    for _ in range(40):
        sample = pipeline({"img_path": path, "instances": [instance]})
        rows, columns = np.nonzero(sample["img"][..., 0] > 127)
        expected_box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert compute_abs_error(sample["gt_bboxes"].tensor[0].numpy(), expected_box).max() <= 1
    assert len(decoded_sizes) == 40
    assert max(decoded_sizes) <= (251, 376)


def test_zoom_out_of_24_megapixel_image_has_low_peak_memory(tmp_path):
    path = str(tmp_path / "large.jpg")
    cv2.imwrite(path, np.zeros((4000, 6000), np.uint8))
    configs = load_config("dfine_s").train_pipeline
    configs[3].update(p=1, side_range=(4, 4))  # An eager canvas would take 1.2 GB.
    pipeline = LazyPipeline([LOAD_IMAGE, *configs[1:]])
    instance = {"bbox": [0, 0, 6000, 4000], "bbox_label": 0, "ignore_flag": 0}
    np.random.seed(0)
    tracemalloc.start()
    samples = [pipeline({"img_path": path, "instances": [instance]}) for _ in range(4)]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert {sample["inputs"].shape for sample in samples} == {(3, 640, 640)}
    assert peak_bytes < 30e6


def test_dataset_uses_lazy_pipeline_only_for_training(shapes):
    configs = [{"type": "LoadImageFromFile"}, {"type": "ShortSideResize", "scale": (50, 30)}]
    test_sample = CocoFolderDataset(str(shapes), test_mode=True, pipeline=configs)[0]
    image = PIL.Image.fromarray(read_image(test_sample["img_path"]))
    expected = image.resize(test_sample["img_shape"][::-1], PIL.Image.Resampling.BILINEAR)
    assert compute_abs_error(test_sample["img"], np.asarray(expected)).max() <= 1
    (training_pipeline,) = CocoFolderDataset(str(shapes), pipeline=configs).pipeline.transforms
    assert isinstance(training_pipeline, LazyPipeline)
