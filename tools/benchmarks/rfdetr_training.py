"""RF-DETR Nano through our training command and through the `rfdetr` package's, on the same images.

The default settings of both train at several scales. The fastest mode of `rfdetr` needs one scale,
and 'ours at one scale' is the row to compare it with.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from .commands import COMMAND, copy_split, open_dataset, time_python
from .contenders import make_config
from .context import ON_GPU, BenchmarkContext, Measurement
from .stopwatch import Stopwatch, parse_readings

NAME = "rf_detr_nano"
SIDE = 384
IMAGE_COUNT = 3200
START_STAGES = ("imports, data and model", "weights and self-check", "loader and first step")


def _write_data(context: BenchmarkContext, directory: Path) -> dict[str, dict]:
    """Write the splits in the layout that `rfdetr` reads. Return our settings for each."""
    source = open_dataset(context, context.data).source("test").load()
    splits = {}
    for name, count in (
        ("train", 24 if context.is_smoke_test else IMAGE_COUNT),
        ("valid", 2),
        ("test", 2),
    ):
        splits[name] = copy_split(source, directory / name, count)
        annotation_path = directory / name / "_annotations.coco.json"
        Path(splits[name]["ann_file"]).rename(annotation_path)
        splits[name]["ann_file"] = str(annotation_path)
    return splits


def make_training_config(
    context: BenchmarkContext, directory: Path, batch_size: int, one_scale: bool, stopwatch: dict
) -> Config:
    config = make_config(context, "ours", NAME)
    splits = _write_data(context, directory)
    config.train_dataloader.dataset.update(splits["train"], data_root="")
    for loader in (config.val_dataloader, config.test_dataloader):
        loader.dataset.update(splits["valid"], data_root="", split="train")
    config.train_dataloader.batch_size = batch_size
    if one_scale:
        del config.train_dataloader["collate_fn"]
        config.train_dataloader.dataset.pipeline[-2].scale = context.scale_size((SIDE, SIDE))
    config.custom_imports.imports.append("tools.benchmarks.stopwatch")
    config.custom_hooks = [{"type": "StopwatchHook", **stopwatch}]
    config.train_cfg.update(max_epochs=1000, val_interval=1000)
    config.default_hooks.checkpoint.interval = 1000
    config.work_dir = str(directory / "run")
    return config


def train_with_rfdetr(
    directory: str, batch_size: int, fastest: bool, stopwatch_settings: dict
) -> None:
    """Call their `train`, with a callback that times it."""
    stopwatch = Stopwatch(**stopwatch_settings)

    def count_step(*_: Any, **__: Any) -> None:
        if stopwatch.count_step():
            stopwatch.report_and_exit()

    callback = import_module("pytorch_lightning.callbacks").LambdaCallback(
        on_train_batch_end=count_step
    )
    training = import_module("rfdetr.training")
    vars(training)["build_trainer"] = partial(training.build_trainer, extra_callbacks=[callback])
    settings: dict[str, Any] = {
        "tensorboard": False,
        "eval_backend": "hotcoco",
        "eval_interval": 1000,
    }
    if fastest:
        # Release 1.14.0 captures in global mode, which the loader's pinning thread breaks.
        graph = torch.cuda.graph
        graph.__init__.__defaults__ = tuple(
            "thread_local" if value == "global" else value
            for value in graph.__init__.__defaults__ or ()
        )
        settings |= {
            "multi_scale": False,
            "uint8_transfer": True,
            "num_workers": 12 if ON_GPU else 0,
        }
    device = "cuda" if ON_GPU else "cpu"
    model = import_module("rfdetr").RFDETRNano(
        pretrain_weights=None, full_step_cuda_graph=fastest, device=device
    )
    output_directory = os.path.join(directory, "run")
    model.train(
        dataset_dir=directory,
        output_dir=output_directory,
        batch_size=batch_size,
        device=device,
        **settings,
    )


def time_training_command(
    context: BenchmarkContext, contender_name: str, batch_size: int
) -> Iterator[Measurement]:
    """`who` is 'ours', 'ours at one scale', 'rfdetr' or 'rfdetr fastest'."""
    one_scale = contender_name not in ("ours", "rfdetr")
    directory = context.scratch_directory / f"{contender_name} {batch_size}".replace(" ", "_")
    steps = 2 if context.is_smoke_test else 60 if contender_name == "rfdetr" else 2400 // batch_size
    warm_up = (
        2 if context.is_smoke_test else 60 if contender_name == "ours" else 15
    )  # Ours first captures its eleven sizes.
    stopwatch = {"warm_up": warm_up, "steps": steps, "scratch": str(context.scratch_directory)}
    if contender_name.startswith("ours"):
        config_path = directory / "config.py"
        make_training_config(context, directory, batch_size, one_scale, stopwatch).dump(config_path)
        arguments = ["-c", COMMAND, "train", str(config_path)]
    else:
        _write_data(context, directory)
        arguments = ["-m", __name__, json.dumps([str(directory), batch_size, one_scale, stopwatch])]
    start_time = time.time()
    readings = parse_readings(time_python(contender_name, *arguments)[1])
    row = (
        f"Training command: {NAME}, batch {batch_size}, {'one scale' if one_scale else 'defaults'}"
    )
    label = "ours" if contender_name.startswith("ours") else contender_name
    yield Measurement(f"{row}, step", label, 1e3 * readings["step_seconds"], "ms")
    yield Measurement(
        f"{row}, to the first step", label, readings["first_step_time"] - start_time, "s"
    )
    if "built_time" in readings:
        times = [
            start_time,
            *(readings[f"{stage}_time"] for stage in ("built", "checked", "first_step")),
        ]
        for stage, (begin, end) in zip(START_STAGES, pairwise(times), strict=True):
            yield Measurement(f"{row}, start: {stage}", label, end - begin, "s")
    yield Measurement(f"{row}, memory", label, readings["memory"][-1][2], "GiB")


if __name__ == "__main__":
    train_with_rfdetr(*json.loads(sys.argv[1]))
