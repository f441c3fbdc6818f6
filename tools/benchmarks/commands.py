"""Time whole commands, beside MMDetection's."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mmdet
import torch
from filelock import FileLock
from mmdet.registry import MODELS

from detr_plugins.checkpoints.conversion import convert_model
from detr_plugins.configuration.configs import load_config
from detr_plugins.data.splits import DataFolder
from detr_plugins.structures.annotations import Annotations

from ..shapes import write_shapes_dataset
from ..toys import shrink_pipeline
from .contenders import get_contender_label, make_config
from .context import HEADLINE_CONFIG, BenchmarkContext, Measurement
from .stopwatch import parse_readings

MMDET = Path(mmdet.__file__).parent / ".mim"
COCO_SIZES = [(480, 640), (427, 640), (640, 480), (375, 500)]
COMMAND = "import sys; from detr_plugins.cli import main; sys.exit(main())"
STOCK_PREDICT = (
    "import sys; from mmdet.apis import DetInferencer; "
    "DetInferencer(*sys.argv[1:3])(sys.argv[3], out_dir=sys.argv[4], no_save_pred=False)"
)


def time_python(contender_name: str, *arguments: object, **environment: str) -> tuple[float, str]:
    """Run Python with `arguments`. Return the elapsed seconds and the standard output."""
    if contender_name == "stock":
        environment |= {
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
            "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1",
        }
    start, command = time.monotonic(), [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stdout[-1000:] + process.stderr[-3000:])
    return time.monotonic() - start, process.stdout


def open_dataset(context: BenchmarkContext, data_directory: Path | None) -> DataFolder:
    with FileLock(context.scratch_directory / "shapes.lock"):
        if data_directory is None and not (context.scratch_directory / "shapes").exists():
            write_shapes_dataset(
                context.scratch_directory / "shapes",
                48,
                48,
                [context.scale_size(size) for size in COCO_SIZES],
            )
    return DataFolder(data_directory or context.scratch_directory / "shapes")


def copy_split(annotations: Annotations, directory: Path, count: int | None) -> dict:
    """Write `count` images, cycling through the split, and a COCO file that MMDetection reads too."""
    directory.mkdir(parents=True)
    images = []
    coco_annotations: list[dict] = []
    for image_id in range(count or len(annotations.images)):
        index = image_id % len(annotations.images)
        image, ground_truth = annotations.images[index], annotations.get_ground_truth(index)
        assert image.path and image.size
        name = f"{image_id}{Path(image.path).suffix}"
        # Decoders ignore trailing bytes, which keep the copies from being read as one image.
        (directory / name).write_bytes(
            Path(image.path).read_bytes() + f"{directory.name} {image_id}".encode()
        )
        images.append(
            {"id": image_id, "file_name": name, "height": image.size[0], "width": image.size[1]}
        )
        for box, label, crowd in zip(
            ground_truth.xywh_boxes.tolist(),
            ground_truth.labels.tolist(),
            ground_truth.crowd.tolist(),
            strict=True,
        ):
            record = {
                "bbox": box,
                "area": box[2] * box[3],
                "category_id": label + 1,
                "iscrowd": int(crowd),
            }
            coco_annotations.append(
                {**record, "id": len(coco_annotations) + 1, "image_id": image_id}
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(annotations.classes, 1)]
    file = directory.with_suffix(".json")
    file.write_text(
        json.dumps({"images": images, "annotations": coco_annotations, "categories": categories})
    )
    return {
        "ann_file": str(file),
        "data_prefix": {"img": str(directory)},
        "metainfo": {"classes": annotations.classes},
    }


def write_config(
    context: BenchmarkContext, contender_name: str, job: str, train: dict, val: dict, **options: Any
) -> Path:
    config, directory = (
        make_config(context, contender_name, HEADLINE_CONFIG),
        context.scratch_directory / f"{job}_{contender_name}",
    )
    config.model.bbox_head.num_classes = len(train["metainfo"]["classes"])
    for split, files in (("train", train), ("val", val), ("test", val)):
        loader = config[f"{split}_dataloader"]
        loader.dataset.update(files, data_root="")
        if context.is_smoke_test:
            loader.update(num_workers=0, persistent_workers=False)
            loader.dataset.pipeline = shrink_pipeline(loader.dataset.pipeline)
    if contender_name == "ours":  # The images repeat, and only the time matters.
        config.val_dataloader.dataset.split = "train"
    config.val_evaluator.ann_file = config.test_evaluator.ann_file = val["ann_file"]
    config.merge_from_dict({"work_dir": str(directory), **options})
    config.dump(directory.with_suffix(".py"))
    return directory.with_suffix(".py")


def time_mim_train_step(context: BenchmarkContext, steps: int) -> Iterator[Measurement]:
    """Time steps with the recipe's augmentation. Ours is timed after it has captured most sizes."""
    steps, count = (4, 8) if context.is_smoke_test else (steps, 2000)
    split = open_dataset(context, context.data).source("test").load()
    train = copy_split(split, context.scratch_directory / "rate_train", count)
    val = copy_split(split, context.scratch_directory / "rate_val", 2)
    stopwatches = {
        "ours": {"warm_up": steps * 2 // 3, "steps": steps - steps * 2 // 3, "gibibytes": 16},
        "stock": {"warm_up": min(steps // 2, 10), "steps": min(steps // 2, 60)},
    }
    for contender_name, stopwatch in stopwatches.items():
        plugins = ["detr_plugins"] if contender_name == "ours" else []
        options = {
            "custom_imports.imports": [*plugins, "tools.benchmarks.stopwatch"],
            "custom_hooks": [
                {"type": "StopwatchHook", "scratch": str(context.scratch_directory), **stopwatch}
            ],
            "train_cfg.val_interval": 50,
            "default_hooks.checkpoint.interval": 50,
        }
        config, start_time = (
            write_config(context, contender_name, "rate", train, val, **options),
            time.time(),
        )
        _, output = time_python(contender_name, MMDET / "tools/train.py", config)
        readings = parse_readings(output)
        seconds, name = readings["step_seconds"], get_contender_label(contender_name)
        yield Measurement("mim train: step, batch 2", name, 1e3 * seconds, "ms")
        yield Measurement(
            "mim train: to the first step", name, readings["first_step_time"] - start_time, "s"
        )
        yield Measurement(
            "mim train: waiting for data", name, 100 * readings["data_seconds"] / seconds, "%"
        )
        if contender_name == "ours":
            yield Measurement(
                "mim train: sizes that ran uncompiled", name, output.count("run uncompiled"), ""
            )
            print(*(line for line in output.splitlines() if "Training with" in line), flush=True)
        for step, host_gib, device_gib in readings["memory"]:
            yield Measurement(f"mim train: peak host memory at step {step}", name, host_gib, "GiB")
            yield Measurement(
                f"mim train: GPU memory reserved at step {step}", name, device_gib, "GiB"
            )


def time_short_run(context: BenchmarkContext, count: int | None) -> Iterator[Measurement]:
    """Time a run on whole splits, or on `count` training images and half as many for validation."""
    directory, (epochs, count) = (
        open_dataset(context, context.short_data),
        (1, 2) if context.is_smoke_test else (5, count),
    )
    train = copy_split(
        directory.source("train").load(), context.scratch_directory / "short_train", count
    )
    val = copy_split(
        directory.source("val").load(),
        context.scratch_directory / "short_val",
        count and count // 2,
    )
    row = f"mim train: {epochs} epochs of {count or 'all'} images, start to finish"
    for contender_name in ("ours", "stock"):
        config = write_config(
            context, contender_name, "short", train, val, **{"train_cfg.max_epochs": epochs}
        )
        yield Measurement(
            row,
            get_contender_label(contender_name),
            time_python(contender_name, MMDET / "tools/train.py", config)[0],
            "s",
        )


def time_inference_commands(context: BenchmarkContext, count: int) -> Iterator[Measurement]:
    """Time `mim test` and `predict` on the same untrained weights, so neither draws a box."""
    split, images = (
        open_dataset(context, context.data).source("test").load(),
        context.scratch_directory / "images",
    )
    count = 2 if context.is_smoke_test else count
    files = copy_split(split, images, count)
    config = write_config(context, "stock", "test", files, files)
    mmdet_model = MODELS.build(load_config(config).model)
    mmdet_model.init_weights()
    mmdet_weights, plugin_weights = (
        context.scratch_directory / "stock.pth",
        context.scratch_directory / "ours.pth",
    )
    torch.save(
        {"state_dict": mmdet_model.state_dict(), "meta": {"dataset_meta": files["metainfo"]}},
        mmdet_weights,
    )
    convert_model(mmdet_weights, config, plugin_weights)
    plugin_config = load_config(write_config(context, "ours", "test", files, files))
    plugin_config.model = load_config(plugin_weights.with_suffix(".py")).model
    plugin_config.dump(plugin_config.filename)

    commands = {
        f"mim test: {count} images": {
            "ours": [MMDET / "tools/test.py", plugin_config.filename, plugin_weights],
            "stock": [MMDET / "tools/test.py", config, mmdet_weights],
        }
    }
    sources = {f"{count} images": images, "one image": next(images.iterdir())}
    for description, source in list(sources.items())[: 1 if context.is_smoke_test else None]:
        commands[f"predict: {description}"] = {
            "ours": [
                "-c",
                COMMAND,
                "predict",
                source,
                "--weights",
                plugin_weights,
                "--out",
                context.scratch_directory / "ours",
            ],
            "stock": [
                "-c",
                STOCK_PREDICT,
                config,
                mmdet_weights,
                source,
                context.scratch_directory / "stock",
            ],
        }
    for row, arguments_by_contender in commands.items():
        for contender_name, arguments in arguments_by_contender.items():
            yield Measurement(
                row,
                get_contender_label(contender_name),
                time_python(contender_name, *arguments)[0],
                "s",
            )
