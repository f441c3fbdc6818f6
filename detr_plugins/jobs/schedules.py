"""Config changes that set the length and the learning rate schedule of a run."""

import math
from typing import Any

from mmengine import Config

from ..errors import InputError
from .request import Recipe, Request

WARM_UP_FRACTION = 0.05  # Of a run's steps.


def make_cosine_schedulers(epochs: int, warm_up_steps: float) -> list[dict]:
    """Return a cosine decay over `epochs`, with a linear warm-up unless `warm_up_steps` is 0."""
    warm_up_end = max(int(warm_up_steps), 2)
    warm_up = {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": warm_up_end}
    decay = {
        "type": "CosineAnnealingLR",
        "end": epochs,
        "eta_min_ratio": 0.05,
        "convert_to_iter_based": True,
    }
    return [warm_up, decay] if warm_up_steps else [decay]


def _rescale_scheduler(
    scheduler: dict, old_epochs: int, new_epochs: int, rescale_all: bool
) -> dict:
    """Rescale every epoch in the scheduler's config, or only those that equal `old_epochs`."""
    if not scheduler.get("by_epoch", True):
        return scheduler

    def rescale_epoch(epoch: int) -> int:
        return math.ceil(epoch * new_epochs / old_epochs)

    scheduler = dict(scheduler)
    for key in ("begin", "end", "T_max"):
        if key in scheduler and (rescale_all or scheduler[key] == old_epochs):
            scheduler[key] = rescale_epoch(scheduler[key])
    if rescale_all and "milestones" in scheduler:
        scheduler["milestones"] = list(map(rescale_epoch, scheduler["milestones"]))
    if scheduler.get("end", math.inf) <= scheduler.get("begin", 0):
        scheduler["end"] = scheduler["begin"] + 1
    return scheduler


def get_length_changes(request: Request, epochs: int | None) -> dict[str, Any]:
    """Rescale the whole schedule to `epochs`. An overridden `max_epochs` moves only its end."""
    config = request.config
    max_epochs = config.train_cfg.get("max_epochs")
    if max_epochs is None and epochs:
        raise InputError(
            f"epochs={epochs} has no effect on a config that counts iterations. Set train_cfg.max_iters."
        )
    original_loop = request.overrides.original.get("train_cfg") or {}
    old_epochs = max_epochs if epochs else original_loop.get("max_epochs", max_epochs)
    new_epochs = epochs or max_epochs
    if old_epochs == new_epochs or not old_epochs:
        return {}
    schedulers = config.get("param_scheduler") or []
    if isinstance(schedulers, dict):
        schedulers = [schedulers]
    schedulers = [
        _rescale_scheduler(scheduler, old_epochs, new_epochs, rescale_all=bool(epochs))
        for scheduler in schedulers
    ]
    return {"train_cfg.max_epochs": new_epochs, "param_scheduler": schedulers}


def get_stopping_changes(config: Config, recipe: Recipe) -> dict[str, Any]:
    """Return the early-stopping hook for `recipe.patience`, and the loop for `recipe.minutes`."""
    changes: dict[str, Any] = {}
    loop = {key: config.train_cfg.get(key, 1) for key in ("max_epochs", "val_interval")}
    if recipe.patience:
        if not config.get("val_cfg"):
            raise InputError(
                f"patience={recipe.patience} counts validations, and the config has no val_cfg."
            )
        hook = {"type": "PatienceHook", "patience": recipe.patience}
        changes["default_hooks.early_stopping"] = hook
    if recipe.minutes:
        if "max_epochs" not in config.train_cfg:
            raise InputError(f"minutes={recipe.minutes} needs a config with train_cfg.max_epochs.")
        changes["train_cfg"] = {"type": "TimedTrainLoop", "minutes": recipe.minutes, **loop}
    elif recipe.epochs and config.train_cfg.get("type") == "TimedTrainLoop":
        changes["train_cfg"] = {"type": "EpochBasedTrainLoop", **loop}
    return changes
