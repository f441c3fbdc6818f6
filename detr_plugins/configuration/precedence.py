"""The precedence of settings at every entry point: the user's, the checkpoint's, the built-in one."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config

from . import accessors
from .overrides import Overrides

POSITION_SETTINGS = {"temperature", "offset"}
# The settings that a model is trained with, and that cannot be inferred from its tensors.
_INPUT_SETTING_KEYS = [f"data_preprocessor.{name}" for name in ("mean", "std", "bgr_to_rgb")]
_INPUT_SETTING_KEYS += [f"transformer.positions.{name}" for name in sorted(POSITION_SETTINGS)]
_THINGS_KEY = "test_cfg.things"  # The checkpoint defines the labels, so its value always wins.
POSITION_NUMBERING_KEY = "neck.by_rows"


def has_hybrid_encoder(model: Mapping[str, Any]) -> bool:
    neck_type = accessors.get_value({"model": model}, "model.neck.type")
    return neck_type in ("HybridEncoder", "mmdet.HybridEncoder")


def get_input_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the normalization and positional encoding of a model's config, ours or MMDetection's."""
    config = {"model": model}
    values = {key: accessors.get_value(config, f"model.{key}") for key in _INPUT_SETTING_KEYS}
    if has_hybrid_encoder(model):
        values[POSITION_NUMBERING_KEY] = model["neck"].get("by_rows")
    return {key: value for key, value in values.items() if value is not None}


def _is_user_override(config: Config, overrides: Overrides, key: str) -> bool:
    """Return whether the config's value at `key`, under `model`, takes precedence over the weights'."""
    if key == _THINGS_KEY:
        return False
    if key == POSITION_NUMBERING_KEY and accessors.get_value(config, f"model.{key}") is None:
        return False  # Configs written up to release 0.3.0 omit it, which is no override.
    return accessors.is_user_override(config, overrides, f"model.{key}")


def select_checkpoint_settings(
    config: Config, overrides: Overrides, stored_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `stored_settings`, keyed under `model`, that replace the config's, by full key."""
    return {
        f"model.{key}": value
        for key, value in stored_settings.items()
        if value != accessors.get_value(config, f"model.{key}")
        and not _is_user_override(config, overrides, key)
    }
