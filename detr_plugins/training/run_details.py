"""What identifies a run, for its report and its experiment loggers."""

from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from ..configuration.datasets import get_datasets
from ..configuration.image_sizes import describe_size
from ..configuration.overrides import flatten_keys

_LENGTH_NAMES = {"minutes": "minutes", "max_epochs": "epochs", "max_iters": "steps"}
# The overrides that `collect_hyperparameters` has under another name, or that are no hyperparameters.
_OMITTED_OVERRIDES = {
    *("data_root", "load_from", "logger", "precision", "randomness.seed", "recipe.fine_tune"),
    *("optim_wrapper.optimizer.lr", "train_dataloader.batch_size"),
    *("recipe.epochs", "recipe.minutes"),
}


def _describe_model(config: Config) -> str:
    base_name = config.get("based_on")
    name = Path(config.filename).stem if config.filename else base_name or str(config.model.type)
    return name if base_name in (None, name) else f"{name}, based on {base_name}"


def _describe_data(config: Config) -> str:
    sources = config.get("data_root") or [
        dataset.get("ann_file") or dataset.get("data_root")
        for dataset in get_datasets(config, "train")
    ]
    return sources if isinstance(sources, str) else ", ".join(map(str, filter(None, sources)))


def describe_run(runner: Runner) -> dict[str, str]:
    """Return the model, the initial weights, the data, the image size and the seed, by label."""
    config = runner.job.config if hasattr(runner, "job") else runner.cfg
    size = describe_size(config)
    tile = runner.job.metadata.tile if hasattr(runner, "job") else None
    details = {
        "Model": _describe_model(config),
        "Initial weights": config.get("load_from"),
        "Data": _describe_data(config),
        "Image size": size and f"resized {size}",
        "Tile size": tile and f"{tile}×{tile} pixels",
        "Seed": str(runner.seed),
    }
    return {label: value for label, value in details.items() if value}


def collect_hyperparameters(runner: Runner) -> dict[str, bool | int | float | str]:
    """Return a job's main settings by name, and the user's other overrides by dotted key."""
    config = runner.job.config
    optimizer = config.optim_wrapper.get("optimizer", {})
    length_key = next(key for key in _LENGTH_NAMES if key in config.train_cfg)
    values: dict[str, Any] = {
        label.lower().replace(" ", "_"): value for label, value in describe_run(runner).items()
    }
    values |= {
        _LENGTH_NAMES[length_key]: config.train_cfg[length_key],
        "batch_size": config.train_dataloader.batch_size,
        "world_size": runner.world_size,
        "optimizer": optimizer.get("type"),
        "lr": optimizer.get("lr"),
        "weight_decay": optimizer.get("weight_decay"),
        "precision": config.get("precision"),
    }
    overrides = flatten_keys(runner.job.overrides.values)
    values |= {key: value for key, value in overrides if key not in _OMITTED_OVERRIDES}
    return {
        name: value if isinstance(value, (int, float)) else str(value)
        for name, value in values.items()
        if value is not None
    }
