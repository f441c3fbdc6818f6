"""An epoch of a real-time model on large photos, with its loader, beside tuned transformers.

Both augment as the authors do, and keep to one input size. Only ours also averages its weights.
"""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import PIL.Image
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from detr_plugins.jobs.request import Request
from detr_plugins.training.detection_job import build_training_runner

from .contenders import HuggingFaceContender, make_config
from .context import ON_GPU, BenchmarkContext, Measurement
from .loader import write_jpeg_dataset

IMAGE_SIZE = (1440, 1920)
INPUT_EDGE = 640
BATCH_SIZE, WORKER_COUNT, STEP_COUNT = (16, 8, 40) if ON_GPU else (4, 2, 6)


class TorchvisionDataset(Dataset):
    """The authors' augmentation, with torchvision's transforms."""

    def __init__(self, file: Path, images: Path, input_edge: int) -> None:
        self.content = json.loads(file.read_text())
        self.images = images
        self.transform = v2.Compose(
            [
                v2.RandomPhotometricDistort(p=0.5),
                v2.RandomZoomOut(fill=0),
                v2.RandomApply([v2.RandomIoUCrop()], p=0.8),
                v2.RandomHorizontalFlip(),
                v2.Resize((input_edge, input_edge)),
                v2.SanitizeBoundingBoxes(labels_getter=None),
                v2.ConvertBoundingBoxFormat("CXCYWH"),
                v2.PILToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.content["images"])

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict]:
        record = self.content["images"][index]
        image = PIL.Image.open(self.images / record["file_name"]).convert("RGB")
        annotations = [
            annotation
            for annotation in self.content["annotations"]
            if annotation["image_id"] == record["id"]
        ]
        xyxy_boxes = [
            (x, y, x + w, y + h)
            for x, y, w, h in (annotation["bbox"] for annotation in annotations)
        ]
        size = image.height, image.width
        boxes = tv_tensors.BoundingBoxes(
            xyxy_boxes, format="XYXY", canvas_size=size, dtype=torch.float
        )
        pixels, boxes = self.transform(image, boxes)
        labels = torch.zeros(len(boxes), dtype=torch.long)
        return pixels, {"class_labels": labels, "boxes": boxes.data / pixels.shape[1]}


def _make_hf_epoch(
    context: BenchmarkContext, contender_name: str, name: str, directory: Path
) -> Callable:
    dataset = TorchvisionDataset(
        directory / "annotations/instances_train.json",
        directory / "train",
        context.scale_size((INPUT_EDGE, INPUT_EDGE))[0],
    )
    contender = HuggingFaceContender(context, contender_name, name)
    loader = DataLoader(
        dataset,
        BATCH_SIZE,
        num_workers=WORKER_COUNT,
        collate_fn=list,
        persistent_workers=True,
        multiprocessing_context="fork",
    )

    def run_epoch() -> None:
        for batch in loader:
            contender.train_on_batch(*zip(*batch, strict=True))

    return run_epoch


def _make_plugin_epoch(context: BenchmarkContext, name: str, directory: Path) -> Callable:
    config = make_config(context, "ours", name)
    del config.train_dataloader.collate_fn
    config.merge_from_dict(
        {
            "data_root": str(directory),
            "work_dir": str(context.scratch_directory / f"epoch_{name}"),
            "default_hooks.closing": None,
            "default_hooks.checkpoint": None,
            "val_cfg": None,
            "val_dataloader": None,
            "val_evaluator": None,
            "train_dataloader.batch_size": BATCH_SIZE,
            "train_dataloader.num_workers": WORKER_COUNT,
        }
    )
    runner = build_training_runner(Request.from_config(config), time.monotonic())
    runner.train_loop.run = lambda: runner.call_hook("before_train")  # Only its set-up runs.
    runner.train()
    return runner.train_loop.run_epoch


def time_epoch(context: BenchmarkContext, contender_name: str, name: str) -> Iterator[Measurement]:
    """Time the second epoch, as the first also starts the workers."""
    context = context._replace(
        scratch_directory=context.scratch_directory / f"{contender_name} {name}"
    )
    directory = write_jpeg_dataset(context, context.scale_size(IMAGE_SIZE), BATCH_SIZE * STEP_COUNT)
    run_epoch = (
        _make_plugin_epoch(context, name, directory)
        if contender_name == "ours"
        else _make_hf_epoch(context, contender_name, name, directory)
    )
    run_epoch()
    start = time.perf_counter()
    run_epoch()
    milliseconds = 1e3 * (time.perf_counter() - start) / (BATCH_SIZE * STEP_COUNT)
    yield Measurement(
        f"An epoch on 1920-pixel photos: {name}, an image", contender_name, milliseconds, "ms"
    )
