"""Adapting a recipe to a run that has few steps: its batch size, learning rate and warm-up."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from mmengine import Config

from ..configuration import accessors
from ..configuration.image_sizes import set_preprocessing
from ..errors import InputError, format_count
from ..structures.annotations import Annotations
from ..validation import check_count, check_positive
from .budgets import (
    choose_validation_interval,
    count_images_per_epoch,
    estimate_epochs,
    list_sample_sizes,
)
from .request import BATCH_SIZE_KEY, LR_KEY, Request, update_record
from .runtime_overrides import get_world_size
from .schedules import WARM_UP_FRACTION, make_cosine_schedulers

MIN_STEP_COUNT = 1000  # A run is short if its recipe's batch size gives fewer steps.
MIN_AUGMENTED_EPOCHS = 10  # In fewer, a new detector does not overfit, and augmentation slows it.


class ShortRun(NamedTuple):
    """A config's `short_run` section, whose keys are these fields.

    All but `min_batch_size` apply only to a new detector, which is one without initial weights.

    Attributes:
        min_batch_size: The smallest batch size that is chosen. BatchNorm needs more than one image.
        lr: The learning rate.
        freeze_backbone: Do not train the backbone, if it has the built-in config's weights.
        query_groups: The number of RF-DETR's query groups that are trained. None trains all.
    """

    min_batch_size: int = 2
    lr: float = 2e-4
    freeze_backbone: bool = False
    query_groups: int | None = None


def _read_settings(config: Config) -> ShortRun:
    settings = update_record(ShortRun(), config.get("short_run") or {}, "short_run")
    check_count("short_run.min_batch_size", settings.min_batch_size)
    check_positive("short_run.lr", settings.lr)
    return settings


def choose_batch_size(image_count: float, min_batch_size: int, max_batch_size: int) -> int:
    """Return the largest batch size in the range that gives `MIN_STEP_COUNT` steps, or the smallest."""
    return min(max(int(image_count / MIN_STEP_COUNT), min_batch_size), max_batch_size)


def _is_adaptable(requested: Request) -> bool:
    """Return whether the user has asked for fine-tuning, or for a built-in recipe of another length."""
    recipe = requested.recipe
    has_length = bool(recipe.epochs or recipe.minutes)
    return recipe.fine_tune or (has_length and requested.has_built_in_recipe)


def _get_user_fine_tuning_value(requested: Request, key: str, default: Any) -> Any:
    """Return the user's value at a `key` that only fine-tuning reads, or `default`."""
    return requested.get_user_value(key, default) if requested.recipe.fine_tune else default


def _get_step_changes(
    requested: Request, config: Config, batch_size: int, images_per_epoch: int
) -> dict[str, Any]:
    """Return the batch size, and the schedule for the steps that it gives."""
    epochs = config.train_cfg.max_epochs
    changes: dict[str, Any] = {BATCH_SIZE_KEY: batch_size}
    if not requested.get_user_value("auto_scale_lr"):
        changes["auto_scale_lr"] = {"enable": False, "base_batch_size": batch_size}
    if not requested.get_user_value("param_scheduler"):
        step_count = epochs * math.ceil(images_per_epoch / batch_size / get_world_size(config))
        has_warm_up = _get_user_fine_tuning_value(requested, "fine_tuning.warm_up", True)
        warm_up_steps = WARM_UP_FRACTION * step_count if has_warm_up else 0
        changes["param_scheduler"] = make_cosine_schedulers(epochs, warm_up_steps)
    if requested.recipe.minutes:
        changes["train_cfg.val_interval"] = choose_validation_interval(requested, epochs)
    return changes


def _get_new_detector_changes(requested: Request, settings: ShortRun) -> dict[str, Any]:
    def is_built_in(key: str) -> bool:
        return not accessors.is_user_override(requested.config, requested.overrides, key)

    defaults = {LR_KEY: _get_user_fine_tuning_value(requested, "fine_tuning.lr", settings.lr)}
    if settings.freeze_backbone and is_built_in("model.backbone.init_cfg"):
        defaults["model.train_cfg.freeze_backbone"] = True
    if settings.query_groups and is_built_in("model.transformer.queries.type"):
        defaults["model.train_cfg.query_groups"] = settings.query_groups
    return {key: requested.get_user_value(key, value) for key, value in defaults.items()}


def _has_built_in_augmentation(requested: Request) -> bool:
    has_custom_collation = requested.get_user_value("train_dataloader.collate_fn")
    return not (accessors.has_custom_augmentation(requested.config) or has_custom_collation)


def remove_augmentation(config: Config) -> Config:
    """Return a copy whose training images are flipped at random, and resized as test images are."""
    config = deepcopy(config)
    flip = {"type": "RandomFlip", "prob": 0.5}
    set_preprocessing(config, [flip, *accessors.get_preprocessing(config)], "train")
    if accessors.resizes_batches(config):
        config.train_dataloader.collate_fn = {"type": "pseudo_collate"}
    return config


def apply_short_run(
    request: Request,
    requested: Request,
    training_sets: Sequence[Annotations],
    *,
    is_new_detector: bool,
    resumes: bool,
) -> Request:
    """Return a copy that is adapted to few steps if it has few, with the decisions in its `recipe`.

    Args:
        request: The request with its fine-tuning or paper's recipe applied.
        requested: The request before that. The values that the user set in it stay.
        training_sets: The training annotations, or none if the config has another package's data sets.
        is_new_detector: The run reads no checkpoint, so that at most its backbone is pretrained.
        resumes: The run keeps the decisions that its checkpoint's options hold.
    """
    config = request.config
    recipe = request.recipe
    settings = _read_settings(config)
    if not (training_sets and "max_epochs" in config.train_cfg and accessors.uses_adam(config)):
        if recipe.short_run:
            raise InputError(
                "recipe.short_run=True needs data_root, train_cfg.max_epochs, and Adam or AdamW."
            )
        return request
    is_undecided = recipe.short_run is None and not resumes and _is_adaptable(requested)
    if not (recipe.short_run or is_undecided):
        return request

    images_per_epoch = count_images_per_epoch(config, list_sample_sizes(training_sets, recipe.tile))
    epochs = estimate_epochs(config, recipe.minutes, images_per_epoch)
    image_count = epochs * images_per_epoch / get_world_size(config)  # On each device.
    max_batch_size = config.train_dataloader.batch_size
    if is_undecided and image_count >= MIN_STEP_COUNT * max_batch_size:
        return request

    recipe = recipe._replace(short_run=True)
    has_user_batch_size = _get_user_fine_tuning_value(requested, "fine_tuning_batch", None)
    is_fixed = has_user_batch_size or requested.get_user_value(BATCH_SIZE_KEY)
    min_batch_size = max_batch_size if is_fixed else settings.min_batch_size
    batch_size = choose_batch_size(image_count, min_batch_size, max_batch_size)
    changes = _get_step_changes(requested, config, batch_size, images_per_epoch)
    if is_new_detector:
        changes |= _get_new_detector_changes(requested, settings)
        is_underfitting = epochs < MIN_AUGMENTED_EPOCHS and _has_built_in_augmentation(requested)
        if recipe.augment is None and is_underfitting:
            recipe = recipe._replace(augment=False)
    return replace(request.with_defaults(changes), recipe=recipe)


def describe_short_run(request: Request) -> list[str]:
    """Return a note for the log if the run is a short one."""
    if not request.recipe.short_run:
        return []
    training_settings = request.config.model.get("train_cfg") or {}
    details = ["its batch size, learning rate and warm-up suit few steps"]
    if training_settings.get("freeze_backbone"):
        details.append("the backbone is frozen")
    if group_count := training_settings.get("query_groups"):
        details.append(f"it trains {format_count(group_count, 'query group')}")
    if request.recipe.augment is False:
        details.append("flips are the only augmentation")
    return [f"This is a short run: {'; '.join(details)}. recipe.short_run=False turns that off."]
