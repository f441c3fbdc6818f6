"""The keys `train`, `seeds` and `grid` of an entry: their validation, and the grid's settings."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from itertools import product
from typing import Any

from ..configuration.overrides import flatten_keys
from ..errors import InputError, format_suggestion
from ..jobs.arguments import TrainingArguments

type Setting = dict[str, Any]  # One value for each key of a grid.

_ARGUMENT_NAMES = [field.name for field in fields(TrainingArguments)]
_RESERVED_KEYS = {
    "work_dir": "each run has its own directory under --out",
    "resume": "an interrupted run is always resumed",
    "randomness.seed": "use seeds",
}
_UNVARIABLE_KEYS = {
    "seed": "use seeds",
    **dict.fromkeys(("data", "data_root"), "its settings must share one validation split"),
}
_EXPONENT_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_MAX_SEED = 2**32 - 1  # NumPy's limit.


def parse_exponents(value: Any) -> Any:
    """Convert nested strings such as '1e-4' to floats. PyYAML does so only for '1.0e-4'."""
    if isinstance(value, dict):
        return {key: parse_exponents(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(parse_exponents, value))
    return float(value) if isinstance(value, str) and _EXPONENT_NUMBER.fullmatch(value) else value


def list_settings(grid: Mapping[str, list] | None) -> list[Setting]:
    """Return every combination of the values of `grid`. Without a grid, it is one empty setting."""
    grid = grid or {}
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def format_setting(setting: Setting) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items())


def apply_setting(arguments: Mapping[str, Any], setting: Setting) -> dict[str, Any]:
    """Return `arguments` with `setting`, whose config keys are added to `options`."""
    merged = dict(arguments)
    for key, value in setting.items():
        if key == "options":
            merged["options"] = {**merged.get("options", {}), **value}
        elif key in _ARGUMENT_NAMES:
            merged[key] = value
        else:
            merged["options"] = {**merged.get("options", {}), key: value}
    return merged


def _check_mapping(name: str, value: Any, example: str) -> None:
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise InputError(f"{name} must be a mapping, such as {example}, not {value!r}.")


def _check_seeds(seeds: Any) -> None:
    is_valid = (
        isinstance(seeds, list)
        and all(type(seed) is int and 0 <= seed <= _MAX_SEED for seed in seeds)
        and 0 < len(seeds) == len(set(seeds))
    )
    if not is_valid:
        raise InputError(
            f"seeds must be a list of distinct whole numbers, such as [0, 1, 2], not {seeds!r}."
        )


def _check_grid(grid: Any, train: Mapping[str, Any]) -> None:
    _check_mapping("grid", grid, "{lr: [1.0e-4, 2.0e-4]}")
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"grid.{key} must be a list of values, not {values!r}.")
        if key in _UNVARIABLE_KEYS:
            raise InputError(f"grid cannot vary {key}: {_UNVARIABLE_KEYS[key]}.")
        if key == "options":
            for value in values:
                _check_mapping("Each of grid.options", value, "{KEY: VALUE}")
        elif key in train or key in train.get("options", {}):
            raise InputError(f"{key} is in both train and grid. Remove it from one.")


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    values = {**arguments, **dict(flatten_keys(arguments.get("options", {})))}
    for key, reason in _RESERVED_KEYS.items():
        if key in values:
            raise InputError(f"{key} cannot be set here: {reason}.")
    if ":" in str(values.get("device")):
        raise InputError(
            f"device={values['device']} cannot be set here, because each run is assigned a GPU. "
            "Select the GPUs with CUDA_VISIBLE_DEVICES."
        )


def check_training_keys(item: Mapping[str, Any]) -> None:
    """Raise `InputError` for a fault in a YAML entry that shows without its config or its data."""
    train = item["train"]
    _check_mapping("train", train, "{epochs: 12} or {}")
    for key in train.keys() - set(_ARGUMENT_NAMES):
        advice = format_suggestion(key, _ARGUMENT_NAMES) or " Put config keys in train.options."
        raise InputError(f"train.{key} is not an argument of detr_plugins.train.{advice}")
    _check_mapping("train.options", train.get("options", {}), "{KEY: VALUE}")
    if "seed" in train and "seeds" in item:
        raise InputError("give seeds or train.seed, not both.")
    _check_seeds(item.get("seeds", [train.get("seed", 0)]))
    grid = item.get("grid", {})
    _check_grid(grid, train)
    for key in ("config", "weights"):
        if key in item and (key in train or key in grid):
            raise InputError(f"{key} is given twice. Remove it from the entry, train or grid.")
    try:
        json.dumps([train, grid])
    except (TypeError, ValueError) as error:  # YAML has dates, sets and bytes.
        raise InputError(f"put the value in quotes: {error}.") from error
    for setting in list_settings(grid):
        _check_arguments(apply_setting(train, setting))
