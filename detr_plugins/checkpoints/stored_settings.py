"""Applying a checkpoint's stored settings to a config, in the order of `precedence.py`."""

from collections.abc import Sequence

from mmengine import Config, ConfigDict

from ..configuration import accessors
from ..configuration.image_sizes import set_preprocessing
from ..configuration.override_tracking import get_overrides
from ..configuration.overrides import Overrides, apply_defaults
from ..configuration.precedence import select_checkpoint_settings
from .checkpoint_metadata import CheckpointMetadata, get_model_settings


def apply_stored_preprocessing(
    config: Config,
    overrides: Overrides,
    preprocessing: Sequence[dict] | None,
    metadata: CheckpointMetadata,
    source: str,
) -> None:
    """Put a checkpoint's `preprocessing` in the test pipeline of `config`, unless the user chose another.

    A size that the checkpoint's training run replaced does not count as chosen.
    """
    config_preprocessing = accessors.get_preprocessing(config)
    if not preprocessing or preprocessing == config_preprocessing:
        return
    if accessors.is_preprocessing_overridden(overrides):
        return
    was_replaced = metadata.replaced_preparation == config_preprocessing
    if was_replaced or not accessors.has_custom_preprocessing(config, overrides):
        metadata.check_allowlist(source, "preparation")
        set_preprocessing(config, preprocessing)


def apply_metadata(config: Config, metadata: CheckpointMetadata) -> ConfigDict:
    """Set the preprocessing in a `config` from MMDetection's APIs, and return the model's config."""
    overrides = get_overrides(config)
    apply_stored_preprocessing(config, overrides, metadata.preparation, metadata, "The checkpoint")
    stored_settings = get_model_settings(metadata.model or {})
    defaults = select_checkpoint_settings(config, overrides, stored_settings)
    return apply_defaults(config, overrides, defaults).model
