"""Train the `rfdetr` package's Nano on BCCD for a given time, from the DINOv2 start that ours has.

That package needs its `train` extra. It prints its own validation and test scores.
"""

import argparse
import shutil
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_patch_embed

from detr_plugins.data.splits import DataFolder

BACKBONE, PATCHES = "backbone.0.encoder.encoder.", "embeddings.patch_embeddings.projection.weight"
ENCODER_LR_MULTIPLE = 1.5  # The ratio of that package's defaults.


def write_rfdetr_dataset(data: Path, directory: Path) -> Path:
    for split, rfdetr_split in (("train", "train"), ("val", "valid"), ("test", "test")):
        (directory / rfdetr_split).mkdir(parents=True)
        shutil.copyfile(data / f"{split}.json", directory / rfdetr_split / "_annotations.coco.json")
        for image in DataFolder(data).source(split).load().images:
            shutil.copy(str(image.path), directory / rfdetr_split)
    return directory


def write_initial_weights(build: Callable, file: Path) -> Path:
    """Write DINOv2's weights to a file, as their training discards weights in memory."""
    dinov2 = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    dinov2[PATCHES] = resample_patch_embed(dinov2[PATCHES], [16, 16])
    state = build(pretrain_weights=None).model.model.state_dict()
    torch.save({"model": state | {BACKBONE + key: dinov2[key] for key in dinov2}}, file)
    return file


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--minutes", type=float, default=30, help="before its last validation")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-4, help="the encoder's is in proportion")
    parser.add_argument("--freeze-encoder", action="store_true", help="do not train DINOv2")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    build = partial(import_module("rfdetr").RFDETRNano, num_classes=3, device="cpu")
    data = write_rfdetr_dataset(options.data, options.out / "data")
    weights = write_initial_weights(build, options.out / "start.pth")
    model = build(pretrain_weights=str(weights), freeze_encoder=options.freeze_encoder)
    training = import_module("rfdetr.training")  # `train` has no option for a time limit.
    limit = timedelta(minutes=options.minutes)
    vars(training)["build_trainer"] = partial(training.build_trainer, max_time=limit)
    quiet = {"num_workers": 0, "tensorboard": False, "eval_backend": "faster_coco_eval"}
    model.train(
        dataset_dir=data,
        output_dir=options.out,
        device="cpu",
        run_test=True,
        batch_size=options.batch_size,
        lr=options.lr,
        lr_encoder=ENCODER_LR_MULTIPLE * options.lr,
        seed=options.seed,
        **quiet,
    )
