"""Reads and validates the list of models to rank."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..families.zoo import PUBLISHED_WEIGHTS_ALIAS
from .training_spec import check_training_keys, parse_exponents

type Row = dict[str, Any]  # An entry's fields, with its metrics or an "error".


def add_note(row: Row, note: str) -> Row:
    """Return a copy of `row` with `note` after any that it has."""
    return {**row, "note": f"{row['note']}; {note}" if row.get("note") else note}


@dataclass(frozen=True)
class Entry:
    """One model. The field names are the keys of the YAML file and of leaderboard.json."""

    name: str
    weights: str | None = None
    config: str | None = None
    predictions: str | None = None
    classes: list[str] | None = None  # For weights that store no class names.
    accelerate: bool = False  # Run an MMDetection model with this package's attention kernels.
    published_ap: float | None = None  # From 0 to 1. It is shown, but never ranked.
    train: dict[str, Any] | None = None  # Arguments of `detr_plugins.train`.
    seeds: list[int] | None = None
    grid: dict[str, list] | None = None  # The values to try, by argument name or config key.

    @property
    def is_trained(self) -> bool:
        """Whether the leaderboard trains the model. `weights` are then its initial weights."""
        return self.train is not None

    def get_seeds(self) -> list[int]:
        return self.seeds or [(self.train or {}).get("seed", 0)]

    def get_training_arguments(self) -> dict[str, Any]:
        """Return the arguments that all of the entry's runs share."""
        sources = {"config": self.config, "weights": self.weights}
        arguments = {key: value for key, value in sources.items() if value} | (self.train or {})
        return {key: value for key, value in arguments.items() if key != "seed"}


def _validate_scored_entry(item: dict) -> None:
    if {"seeds", "grid"} & set(item):
        raise InputError("seeds and grid need train. For the default settings, add train: {}.")
    if not item.get("weights") and {"config", "classes", "accelerate"} & set(item):
        raise InputError("config, classes and accelerate need weights, or train.")
    source_count = sum(bool(item.get(key)) for key in ("weights", "predictions"))
    if source_count > 1 or (not source_count and item.get("published_ap") is None):
        raise InputError("give weights or predictions, or train, or published_ap alone.")


def _validate_entry(item: Any) -> None:
    valid_keys = [field.name for field in fields(Entry)]
    if not isinstance(item, dict) or "name" not in item or not set(item) <= set(valid_keys):
        raise InputError(f"it needs a name, and can have only {', '.join(valid_keys)}.")
    if not isinstance(item["name"], str):
        raise InputError(f"put the name in quotes; it was read as {item['name']!r}.")
    published_ap = item.get("published_ap")
    is_fraction = isinstance(published_ap, (int, float)) and 0 <= published_ap <= 1
    if published_ap is not None and not is_fraction:
        raise InputError(
            f"published_ap must be from 0 to 1, not {published_ap!r}. "
            "For example, write 44.5 as 0.445."
        )
    if "train" not in item:
        _validate_scored_entry(item)
    elif {"predictions", "classes"} & set(item):
        raise InputError("train cannot be combined with predictions or classes.")
    else:
        check_training_keys(item)


def _resolve_path(key: str, value: Any, directory: Path) -> Any:
    """Return the path of `value` in `directory` if it exists there. Otherwise it may be a name."""
    if isinstance(value, list):
        return [_resolve_path(key, item, directory) for item in value]
    if not value or (key, value) == ("weights", PUBLISHED_WEIGHTS_ALIAS):
        return value
    path = directory / str(value)
    return str(path if path.exists() else value)


def _resolve_paths(section: dict, directory: Path) -> dict:
    """Return a copy of an entry, or of its `train` or `grid`, with its paths resolved."""
    keys = section.keys() & {"weights", "config", "predictions", "data"}
    return section | {key: _resolve_path(key, section[key], directory) for key in keys}


def _make_entry(item: dict, directory: Path) -> Entry:
    item = _resolve_paths(item, directory)
    for key in item.keys() & {"train", "grid"}:
        item[key] = _resolve_paths(parse_exponents(item[key]), directory)
    return Entry(**item)


def read_entries(path: Path) -> list[Entry]:
    """Read a YAML or JSON list, and resolve its paths relative to its directory."""
    try:
        items = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read the list of models {path}: {error}") from error
    if not isinstance(items, list) or not items:
        raise InputError(f"{path} must be a list of models, each with a name.")
    entries = []
    for number, item in enumerate(items, 1):
        try:
            _validate_entry(item)
        except InputError as error:
            raise InputError(f"{path}, model {number}: {error}") from error
        entries.append(_make_entry(item, path.parent))
    if len({entry.name for entry in entries}) < len(entries):
        raise InputError(f"{path}: two models have the same name.")
    return entries
