"""Short training runs."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import mmengine
import torch
from mmdet.registry import RUNNERS
from mmengine import Config

from detr_plugins.checkpoints import serialization
from detr_plugins.configuration.configs import load_config, write_child_config
from detr_plugins.jobs.request import Request
from detr_plugins.jobs.resolve import resolve_training_job
from detr_plugins.training.detection_job import build_training_runner
from tools.toys import make_tiny_config, shrink_pipeline

from .files import write_text
from .models import build_model, perturb_weights

CLASSES = ("square", "triangle", "disc")
ROOT = Path(__file__).parents[2]


def make_run_config(name, data, work_dir, epochs=1, **options):
    """Return a tiny config that trains on small images."""
    config = make_tiny_config(name)
    for split in ("train", "val", "test"):
        loader = config[f"{split}_dataloader"]
        loader.dataset.pipeline = shrink_pipeline(loader.dataset.pipeline)
        loader.num_workers = 0
    config.merge_from_dict(
        {
            "data_root": str(data),
            "work_dir": str(work_dir),
            "randomness": {"seed": 0},
            "default_hooks.report": None,
            "train_cfg.max_epochs": epochs,
            "default_hooks.logger.interval": 1,
            "log_processor.window_size": 1,
            **options,
        }
    )
    return config


def build_job(config):
    return RUNNERS.build(config)


def resolve_training(config):
    return resolve_training_job(Request.from_config(config))


def build_runner(config):
    """Return the runner that `build_job(config).train()` would use."""
    return build_training_runner(Request.from_config(config), time.monotonic())


def read_logged_values(work_dir, key="loss"):
    files = sorted(Path(work_dir).glob("*/vis_data/scalars.json"))
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [record[key] for record in records if key in record]


def run_process(*command, cwd=ROOT, **environment):
    """Run `command` with this environment's scripts first on `PATH`, and assert that it succeeds."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        list(map(str, command)),
        env={**os.environ, "PATH": path, **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    return result


def assert_no_warnings(output):
    warnings = re.findall(r".*(?:Warning:|WARNING|nanobind).*", output)
    assert not warnings, warnings


def save_untrained_checkpoint(name, directory):
    """Save a tiny untrained model of three classes in this package's format, and return the path."""
    config = make_run_config(name, "", directory)
    path = Path(directory, f"{name}.pth")
    meta = {
        "detr_plugins": serialization.serialize_metadata(config),
        "dataset_meta": {"classes": CLASSES},
    }
    state_dict = perturb_weights(build_model(config)).state_dict()
    serialization.save_checkpoint({"meta": meta, "state_dict": state_dict}, path)
    return path


def load_state_dict(path):
    return torch.load(path, weights_only=True)["state_dict"]


def write_user_config(directory, data="elsewhere", name="detr_r50", **options):
    """Write a tiny config to `my.py`, where `options` are values and not overrides. Return the path."""
    config = make_run_config(name, data, directory, **options)
    config.pop("work_dir")
    write_text(Path(directory, "my.py"), config.pretty_text)
    return Path(directory, "my.py")


def make_child_config(name, directory, text=""):
    write_child_config(name, directory / "child.py")
    with (directory / "child.py").open("a") as file:
        file.write(text)
    return load_config(directory / "child.py")


def build_mim_job(config_path, work_dir=None, resume=False, **options):
    """Return the job that MMDetection's scripts would build."""
    config = Config.fromfile(config_path)
    config.merge_from_dict(options)
    config.work_dir = str(work_dir or config.work_dir)
    if resume:
        config.resume = True
        config.load_from = None
    return build_job(config)


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def copy_dataset(data, directory, edit=None, split="val"):
    """Copy `data` to `directory`, where `edit` changes the annotations of `split` in place."""
    shutil.copytree(data, directory)
    file = directory / f"annotations/instances_{split}.json"
    content = json.loads(file.read_text())
    if edit is not None:
        edit(content)
    file.write_text(json.dumps(content))
    return directory


def reduce_startup_overhead():
    """Skip config formatting and most garbage collection, which would dominate a short run."""
    mmengine.config.config.FormatCode = lambda text, **_: (text, False)
    gc.freeze()
    gc.set_threshold(100_000)
