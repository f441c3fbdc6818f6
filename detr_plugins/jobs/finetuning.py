"""The fine-tuning recipe: its length, batch size and learning rates, chosen from the data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmengine import Config

from ..acceleration.execution_plan import LONG_RUN_GRID
from ..configuration import accessors
from ..configuration.configs import uses_set_prediction_detector
from ..configuration.datasets import get_pipelines, loads_masks
from ..ops.devices import choose_device
from ..structures.annotations import Annotations
from .budgets import (
    choose_epochs,
    choose_validation_interval,
    count_images_per_epoch,
    get_budget,
    get_input_scale,
    list_sample_sizes,
)
from .finetuning_resize import apply_image_size
from .model_probes import fit_batch_size_to_gpu
from .request import BATCH_SIZE_KEY, LR_KEY, Request, update_record
from .schedules import WARM_UP_FRACTION, get_length_changes, make_cosine_schedulers


class FineTuning(NamedTuple):
    """A config's `fine_tuning` section, whose keys are these fields. The defaults are DETR's.

    Attributes:
        replaces: The training transforms that the chosen resizing replaces. By default, the
            resizing transforms of the built-in configs.
        lr: The learning rate for Adam. None scales the config's learning rates to the batch size.
        lr_multiples: Multipliers of `lr`, by parameter name.
        warm_up: Start with a linear warm-up of the learning rate.
        dropout: The transformer's dropout probability. Dropout slows a short run's convergence.
    """

    replaces: Sequence[dict] | None = None
    lr: float | None = 1e-4
    lr_multiples: Mapping[str, float] = {"backbone": 0.3, "bbox_head.classifiers": 10}
    warm_up: bool = True
    dropout: float = 0.0


MAX_WARM_UP_STEPS = 200

_CUSTOM_KEYS = "optim_wrapper.paramwise_cfg.custom_keys"


def choose_padding_grid(sizes: Sequence[tuple[int, int]]) -> int:
    """Return a fine grid only for few aspect ratios, because each padded size needs a CUDA graph."""
    aspect_ratios = {round(width / height, 2) for height, width in sizes}
    return 32 if len(aspect_ratios) <= 12 else LONG_RUN_GRID


def _get_lr_changes(request: Request, settings: FineTuning, batch_size: int) -> dict[str, Any]:
    config = request.config
    optimizer = config.optim_wrapper.optimizer
    lr = request.get_user_value(LR_KEY, settings.lr)
    if settings.lr is None:
        scaled_lr = optimizer.lr * batch_size / config.auto_scale_lr.base_batch_size
        return {LR_KEY: lr or scaled_lr}
    if not accessors.uses_adam(config):  # SGD needs another order of magnitude.
        return {}
    groups = dict(accessors.get_value(config, _CUSTOM_KEYS) or {})
    for name, default_lr_mult in settings.lr_multiples.items():
        lr_mult = request.get_user_value(f"{_CUSTOM_KEYS}.{name}.lr_mult", default_lr_mult)
        groups[name] = {**groups.get(name, {}), "lr_mult": lr_mult}
    return {LR_KEY: lr, _CUSTOM_KEYS: groups}


def _can_compute_validation_loss(config: Config) -> bool:
    """Return whether validation loads masks, if training does."""
    return loads_masks(*get_pipelines(config, "val")) or not loads_masks(
        *get_pipelines(config, "train")
    )


def apply_fine_tuning(request: Request, training_sets: Sequence[Annotations]) -> Request:
    """Return a copy with the settings that suit the data, except for those that the user has set."""
    recipe = request.recipe
    settings = update_record(FineTuning(), request.config.get("fine_tuning") or {}, "fine_tuning")
    image_sizes = list_sample_sizes(training_sets, recipe.tile)
    config = apply_image_size(
        request.config, settings.replaces, training_sets, image_sizes, recipe.size
    )
    request = request.with_config(config)
    if uses_set_prediction_detector(config) and not request.get_user_value(
        "model.transformer.dropout"
    ):
        request = request.with_defaults({"model.transformer.dropout": settings.dropout})
    config = request.config

    device = choose_device(config.get("device"))
    is_on_gpu = device.type == "cuda"
    images_per_epoch = count_images_per_epoch(config, image_sizes)
    epochs = choose_epochs(request, images_per_epoch)
    batch_size = request.get_user_value(BATCH_SIZE_KEY)
    if batch_size is None:
        batch_size = min(
            config.get("fine_tuning_batch") or get_budget(config).batch_size, len(image_sizes)
        )
        if is_on_gpu:
            batch_size = fit_batch_size_to_gpu(config, batch_size, get_input_scale(config), device)
    val_interval = choose_validation_interval(request, epochs)

    defaults = {
        "default_hooks.checkpoint.interval": val_interval if is_on_gpu else 1,
        "default_hooks.checkpoint.max_keep_ckpts": 1,
        "validation_loss": _can_compute_validation_loss(config),
    }
    if is_on_gpu and config.default_hooks.get("tuning"):
        defaults["default_hooks.tuning.grid"] = choose_padding_grid(image_sizes)
    changes = {key: request.get_user_value(key, default) for key, default in defaults.items()}
    if not accessors.uses_ema(config):
        changes["default_hooks.averaging"] = {"type": "EMAHook", "ema_type": "WarmAverage"}
    if request.get_user_value("param_scheduler") and "max_epochs" in config.train_cfg:
        changes |= get_length_changes(request, epochs)
    else:
        step_count = epochs * math.ceil(images_per_epoch / batch_size)
        warm_up_steps = min(WARM_UP_FRACTION * step_count, MAX_WARM_UP_STEPS)
        changes["param_scheduler"] = make_cosine_schedulers(
            epochs, warm_up_steps if settings.warm_up else 0
        )
    changes |= {
        "auto_scale_lr": {"enable": False, "base_batch_size": batch_size},
        BATCH_SIZE_KEY: batch_size,
        "train_cfg": {
            "type": "EpochBasedTrainLoop",
            "max_epochs": epochs,
            "val_interval": val_interval,
        },
    }
    return request.with_defaults(changes | _get_lr_changes(request, settings, batch_size))
