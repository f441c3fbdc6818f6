"""How much a run can train on its device: its images, epochs and validations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmengine import Config

from ..configuration import accessors
from ..configuration.datasets import get_datasets
from ..image.exif import Size
from ..structures.annotations import Annotations
from ..structures.tiles import count_tiles_per_epoch
from .request import Request
from .runtime_overrides import get_world_size, runs_on_gpu


class ComputeBudget(NamedTuple):
    pixel_count: float  # Summed over all training images of all epochs.
    epoch_range: tuple[int, int]
    batch_size: int
    validation_count: int


GPU_BUDGET = ComputeBudget(pixel_count=8e9, epoch_range=(12, 150), batch_size=8, validation_count=5)
CPU_BUDGET = ComputeBudget(pixel_count=5e8, epoch_range=(2, 30), batch_size=2, validation_count=2)
MIN_PIXELS_PER_IMAGE = 640 * 480  # Smaller images save little time.
DEFAULT_SCALE = (1333, 800)
# Nominal training speeds. A measured speed would give equal commands different settings.
GPU_PIXELS_PER_SECOND = 3e7
CPU_THREAD_PIXELS_PER_SECOND = 1e5


def get_budget(config: Config) -> ComputeBudget:
    return GPU_BUDGET if runs_on_gpu(config) else CPU_BUDGET


def get_input_scale(config: Config) -> Sequence[int]:
    return accessors.find_scale(accessors.get_preprocessing(config)) or DEFAULT_SCALE


def list_sample_sizes(training_sets: Sequence[Annotations], tile: int | None) -> list[Size]:
    """Return the height and width of each image of an epoch, or with `tile`, of each crop."""
    sizes = [
        image.size for annotations in training_sets for image in annotations.images if image.size
    ]
    if not tile:
        return sizes
    return [
        (min(height, tile), min(width, tile))
        for height, width in sizes
        for _ in range(count_tiles_per_epoch((height, width), tile))
    ]


def count_images_per_epoch(config: Config, sample_sizes: Sequence[Size]) -> int:
    repeat_count = math.prod(dataset.get("times", 1) for dataset in get_datasets(config, "train"))
    return len(sample_sizes) * repeat_count


def choose_epochs(request: Request, images_per_epoch: int) -> int:
    """Return the user's number of epochs, or the one that the device's budget allows."""
    budget = get_budget(request.config)
    pixels_per_image = max(math.prod(get_input_scale(request.config)), MIN_PIXELS_PER_IMAGE)
    epochs_in_budget = round(budget.pixel_count / pixels_per_image / images_per_epoch)
    epochs = int(np.clip(epochs_in_budget, *budget.epoch_range))
    if request.recipe.minutes:
        return epochs
    return request.recipe.epochs or request.get_user_value("train_cfg.max_epochs", epochs)


def choose_validation_interval(request: Request, epochs: int) -> int:
    """Return the user's interval in epochs, or the one that gives the budget's validation count."""
    count = max(get_budget(request.config).validation_count, 4 * (request.recipe.patience or 0))
    return request.get_user_value("train_cfg.val_interval", math.ceil(epochs / count))


def estimate_epochs(config: Config, minutes: float | None, images_per_epoch: int) -> float:
    """Return the number of passes over the data: `max_epochs`, or those that `minutes` allows."""
    if not minutes:
        return config.train_cfg.max_epochs
    cpu_pixels_per_second = CPU_THREAD_PIXELS_PER_SECOND * torch.get_num_threads()
    pixels_per_second = GPU_PIXELS_PER_SECOND if runs_on_gpu(config) else cpu_pixels_per_second
    pixel_count = 60 * minutes * pixels_per_second * get_world_size(config)
    return pixel_count / math.prod(get_input_scale(config)) / images_per_epoch
