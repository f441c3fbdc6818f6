"""Time each built-in training pipeline, beside Pillow's decoding and bilinear resizing to the same size."""

import json
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from mmdet.registry import DATASETS
from mmengine import ConfigDict
from mmengine.registry import FUNCTIONS

from detr_plugins.configuration.configs import load_config
from detr_plugins.image.decode import IMAGE_SUFFIXES, read_image
from detr_plugins.jobs.finetuning_resize import make_resize_augmentation

from .context import HEADLINE_CONFIG, BenchmarkContext, Measurement

FINE_TUNING = "fine-tuning at 800×608"
PIPELINES = (
    "dfine_l",
    "deim_dfine_l",
    "rtdetr_v2_r18",
    "rf_detr_nano",
    "rf_detr_seg_nano",
    HEADLINE_CONFIG,
    FINE_TUNING,
    "retinanet_dpt_tiny",
    "mask_rcnn_dpt_tiny",
    "mask_dino_r50",
    "mask_dino_r50_panoptic",
    "detr_r50_panoptic",
)
OBJECT_COUNT = 7  # as in COCO's average image


def _make_image(
    rng: np.random.Generator, size: tuple[int, int], real_path: Path | None
) -> np.ndarray:
    if real_path:
        return cv2.resize(read_image(real_path), size[::-1], interpolation=cv2.INTER_CUBIC)
    low_frequencies = rng.integers(256, size=(size[0] // 12, size[1] // 12, 3), dtype=np.uint8)
    noise = rng.integers(12, size=(*size, 3), dtype=np.uint8)
    return cv2.add(cv2.resize(low_frequencies, size[::-1], interpolation=cv2.INTER_CUBIC), noise)


def _make_ellipse_polygon(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Return an ellipse whose axes are 5% to 60% of the image's width and height."""
    radii = np.exp(rng.uniform(np.log(0.025), np.log(0.3))) * np.array(size[::-1])
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    center = rng.uniform(radii, size[::-1] - radii)
    return (center + radii * np.stack([np.cos(angles), np.sin(angles)], 1)).astype(np.int32)


def write_jpeg_dataset(context: BenchmarkContext, size: tuple[int, int], count: int) -> Path:
    """Write JPEGs in COCO's layout. With `--data`, their pixels are real, but not their objects."""
    root, rng = context.scratch_directory / f"photos_{size[1]}", np.random.default_rng(0)
    for directory in ("train", "annotations/panoptic_train"):
        (root / directory).mkdir(parents=True)
    files = sorted(context.data.rglob("*")) if context.data else []
    real_paths = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    images, objects, panoptic = [], [], []
    for index in range(count):
        pixels = _make_image(rng, size, real_paths[index % len(real_paths)] if real_paths else None)
        cv2.imwrite(str(root / f"train/{index}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])
        images.append(
            {"id": index, "file_name": f"{index}.jpg", "height": size[0], "width": size[1]}
        )
        ids, segments = np.zeros((*size, 3), np.uint8), []
        for segment_id in range(1, OBJECT_COUNT + 1):
            polygon = _make_ellipse_polygon(rng, size)
            cv2.fillPoly(ids, [polygon], (0, 0, segment_id))
            record = {"category_id": 1, "bbox": cv2.boundingRect(polygon)}
            segments.append({**record, "id": segment_id})
            objects.append(
                {**record, "image_id": index, "segmentation": [polygon.ravel().tolist()]}
            )
        cv2.imwrite(str(root / f"annotations/panoptic_train/{index}.png"), ids)
        panoptic.append({"image_id": index, "file_name": f"{index}.png", "segments_info": segments})
    categories = [{"id": 1, "name": "ellipse", "isthing": 1}]
    for task, records in (("instances", objects), ("panoptic", panoptic)):
        document = {"images": images, "annotations": records, "categories": categories}
        (root / f"annotations/{task}_train.json").write_text(json.dumps(document))
    return root


def _build_dataset_and_collate(name: str, root: Path) -> tuple[Any, Callable]:
    """Return the dataset and the `collate_fn` of the config `name`."""
    loader = load_config(HEADLINE_CONFIG if name == FINE_TUNING else name).train_dataloader
    if name == FINE_TUNING:
        loader.dataset.pipeline[3] = ConfigDict(make_resize_augmentation(800, 608))
    settings = dict(loader.get("collate_fn") or {"type": "pseudo_collate"})
    collate = partial(FUNCTIONS.get(settings.pop("type")), **settings)
    task = "panoptic" if loader.dataset.get("panoptic") else "instances"
    files = {"ann_file": f"annotations/{task}_train.json", "data_prefix": {"img": "train"}}
    return DATASETS.build({**loader.dataset, **files, "data_root": str(root)}), collate


def _measure_sample_ms(name: str, root: Path, sample_count: int) -> tuple[float, float]:
    """Return the mean CPU milliseconds of a sample for the pipeline and for Pillow, interleaved."""
    (dataset, collate), pipeline_time, pillow_time = (
        _build_dataset_and_collate(name, root),
        0.0,
        0.0,
    )
    np.random.seed(0)
    torch.manual_seed(0)
    for index in np.arange(sample_count) % len(dataset):
        start = time.process_time()
        sample = dataset[index]
        height, width = sample["inputs"].shape[1:]
        collate([sample])
        middle = time.process_time()
        with PIL.Image.open(sample["data_samples"].img_path) as image:
            np.asarray(image.resize((width, height), PIL.Image.Resampling.BILINEAR))
        pipeline_time, pillow_time = (
            pipeline_time + middle - start,
            pillow_time + time.process_time() - middle,
        )
    return 1e3 * pipeline_time / sample_count, 1e3 * pillow_time / sample_count


def _use_one_thread() -> None:
    """Match the thread count of a data loader's worker."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)


def time_pipelines(context: BenchmarkContext) -> Iterator[Measurement]:
    _use_one_thread()
    for size, sample_count in (((480, 640), 192), ((1280, 1920), 64)):
        root = write_jpeg_dataset(
            context, context.scale_size(size), 2 if context.is_smoke_test else 16
        )
        for name in PIPELINES:
            with context.lock_machine(exclusive=True):
                pipeline_time, pillow_time = _measure_sample_ms(
                    name, root, 2 if context.is_smoke_test else sample_count
                )
            row = f"Loader, {size[1]}-pixel photos: {name}"
            yield Measurement(row, "ours", pipeline_time, "CPU ms")
            yield Measurement(row, "Pillow", pillow_time, "CPU ms")


def time_large_image(context: BenchmarkContext, name: str) -> Iterator[Measurement]:
    """Time a 36-megapixel image. Peak memory includes the imports and the image's generation."""
    _use_one_thread()
    private_context = context._replace(scratch_directory=context.scratch_directory / name)
    with context.lock_machine(exclusive=True):
        pipeline_time, pillow_time = _measure_sample_ms(
            name, write_jpeg_dataset(private_context, context.scale_size((4912, 7360)), 1), 20
        )
    row = f"Loader, a 36-megapixel photo: {name}"
    yield Measurement(row, "ours", pipeline_time, "CPU ms")
    yield Measurement(row, "Pillow", pillow_time, "CPU ms")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    yield Measurement(f"{row}, peak memory", "ours", peak, "GB")
