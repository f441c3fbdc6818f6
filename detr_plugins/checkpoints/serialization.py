"""This package's checkpoint format: MMDetection's, in built-in types, with the model's config."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config

from ..configuration.accessors import RUN_SETTINGS, get_preprocessing
from ..configuration.configs import strip_weight_initialization
from ..errors import InputError
from ..outputs import OutputType, atomic_write
from .checkpoint_metadata import METADATA_KEY, CheckpointMetadata
from .reading import Checkpoint


def to_builtin_types(value: Any) -> Any:
    """Convert `value` recursively to the types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Mapping):
        return {key: to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_builtin_types(item) for item in value]
    if isinstance(value, tuple):
        return tuple(to_builtin_types(item) for item in value)
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return value if isinstance(value, (str, int, float, type(None))) else repr(value)


def serialize_metadata(
    config: Config, metadata: CheckpointMetadata | None = None
) -> dict[str, Any]:
    """Return the value of `meta["detr_plugins"]`: `metadata`, with the fields that `config` gives."""
    model = strip_weight_initialization(config.model)
    if train_cfg := model.get("train_cfg"):
        model["train_cfg"] = {key: train_cfg[key] for key in train_cfg if key not in RUN_SETTINGS}
    metadata = replace(
        metadata or CheckpointMetadata(),
        model=model,
        preparation=get_preprocessing(config),
        based_on=config.get("based_on"),
    )
    return to_builtin_types(metadata.to_dict())


def build_stored_config(checkpoint: Checkpoint) -> Config:
    """Build the config in the checkpoint's metadata. It must contain only allowlisted types."""
    metadata = checkpoint.metadata
    metadata.check_allowlist(checkpoint.name, "model", "preparation")
    if metadata.preparation is None:
        raise InputError(f"{checkpoint.name} stores no resize transforms. Give its config.")
    pipeline = [{"type": "LoadImageFromFile"}, *metadata.preparation, {"type": "PackDetInputs"}]
    config = Config(
        {"model": metadata.model, "test_dataloader": {"dataset": {"pipeline": pipeline}}}
    )
    if metadata.based_on:
        config.based_on = metadata.based_on
    return config


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    content = to_builtin_types(content)
    metadata = content.get("meta", {}).get(METADATA_KEY, {})
    if "model" in metadata:
        # MMDetection's loaders pass a model only the state dict and its `_metadata`.
        state_dict = OrderedDict(content["state_dict"])
        model_fields = {key: value for key, value in metadata.items() if key != "trained_on"}
        vars(state_dict)["_metadata"] = OrderedDict({"": {METADATA_KEY: model_fields}})
        content["state_dict"] = state_dict
    with (
        atomic_write(path, OutputType.CHECKPOINT) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        torch.save(content, file)
