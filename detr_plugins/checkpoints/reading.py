"""Reading a checkpoint's tensors, metadata and stored settings."""

import os
import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine import Config
from torch import Tensor

from ..compat.safe_globals import load_weights_only
from ..configuration.allowlist import check_allowlist
from ..configuration.precedence import get_input_settings
from ..errors import InputError, summarize_error
from ..families.family_spec import StateDict, StoredFile, StoredSettings
from ..families.zoo import PUBLISHED_WEIGHTS_ALIAS, get_published_sources
from ..files import is_onnx
from ..heads.spec import HeadSpec, infer_head_spec
from ..structures.class_names import as_class_names
from ..text_files import read_json
from .checkpoint_metadata import CheckpointMetadata, parse_metadata
from .download import HF_WEIGHT_FILES, get_download_path, resolve_weights_path
from .external_configs import parse_arguments, parse_mmdet_config_text, read_hf_directory
from .key_conversion import convert_detector_keys, detect_layout
from .metadata import ModelMetadata

WeightsSource = str | os.PathLike


@dataclass
class Checkpoint:
    name: str  # The source as the user gave it, for messages.
    path: Path
    state_dict: StateDict  # With the file's keys.
    content: dict[str, Any]  # The whole file.
    settings: StoredSettings = field(default_factory=StoredSettings)
    metadata: CheckpointMetadata = field(init=False)

    def __post_init__(self) -> None:
        self.metadata = parse_metadata(self.meta)

    @cached_property
    def converted_state(self) -> StateDict:
        """The state dict with this package's keys."""
        return convert_detector_keys(self.state_dict)

    @property
    def meta(self) -> dict[str, Any]:
        """The raw dictionary, for mmengine's keys. `metadata` has this package's."""
        return self.content.get("meta") or {}

    @property
    def class_names(self) -> list[str] | None:
        """One name for each label or, in Hugging Face's files, for each logit."""
        names = self.metadata.dataset.classes or self.settings.logit_names
        return as_class_names(names) if names else None

    @property
    def model_metadata(self) -> ModelMetadata:
        """The fields that the file determines without a config."""
        return ModelMetadata(
            self.class_names or (),
            threshold=self.metadata.threshold,
            nms=self.metadata.nms,
            pixel_range=self.metadata.dataset.pixel_range,
            trained_on=self.metadata.trained_on,
            split_from=self.metadata.dataset.split_from,
            tile=self.metadata.tile,
        )

    def get_head_spec(self, scoring: str, query_tables: Sequence[str] = ()) -> HeadSpec:
        model = self.metadata.model or {"bbox_head": {"spare_rows": self.settings.spare_rows}}
        return infer_head_spec(self.converted_state, model, self.class_names, scoring, query_tables)


def _load_file(source: str) -> tuple[Path, Any]:
    """Return the local path and content of `source`. A corrupt download is deleted and retried once."""
    for is_last_attempt in (False, True):
        path = resolve_weights_path(source)
        if is_onnx(path):
            raise InputError(f"{source} is an ONNX file, and this needs the model's checkpoint.")
        load = safetensors.torch.load_file if path.suffix == ".safetensors" else load_weights_only
        try:
            return path, load(path)
        except Exception as error:  # Corrupt files raise many types of error.
            unsafe_global = re.search(r"GLOBAL \S+|getattr\(.*is not allowed", str(error))
            if isinstance(error, pickle.UnpicklingError) and unsafe_global:
                raise InputError(
                    f"{source} contains more than tensors and built-in types ({unsafe_global[0]}), "
                    "so loading it could run code. It was not loaded."
                ) from None
            is_download = path == get_download_path(source)
            if is_download:
                path.unlink(missing_ok=True)
            if is_last_attempt or not is_download:
                break
    raise InputError(f"{source} is truncated, corrupt or not a checkpoint.")


def _extract_state_dict(source: str, content: Any) -> StateDict:
    entries = content if isinstance(content, dict) else {}
    ema_state = entries["ema"].get("module") if isinstance(entries.get("ema"), dict) else None
    candidates = entries.get("state_dict"), ema_state, entries.get("model"), entries
    stored_state = next(candidate for candidate in candidates if isinstance(candidate, dict))
    state_dict = {
        str(key).removeprefix("module."): value
        for key, value in stored_state.items()
        if isinstance(value, Tensor)
    }
    if not state_dict:
        raise InputError(f"{source} contains no weights.")
    for key, tensor in state_dict.items():
        is_weight = tensor.is_floating_point() and not key.endswith(("mask", "decoder.anchors"))
        if is_weight and not tensor.sum(dtype=torch.float32).isfinite():
            raise InputError(f"{source} is from a run that diverged: {key} is not finite.")
    return state_dict


def _read_settings(checkpoint: Checkpoint) -> StoredSettings:
    metadata = checkpoint.metadata
    if metadata.model is not None:
        return StoredSettings(
            preprocessing=None if metadata.preparation is None else list(metadata.preparation),
            input_settings=get_input_settings(metadata.model),
        )
    path = checkpoint.path
    content = checkpoint.content
    hf_config_path = path.with_name("config.json")
    if path.name in HF_WEIGHT_FILES and hf_config_path.is_file():
        settings = read_hf_directory(path.parent)
        content = read_json(hf_config_path)
    elif isinstance(checkpoint.meta.get("cfg"), str):
        settings = parse_mmdet_config_text(checkpoint.meta["cfg"])
    else:
        settings = parse_arguments(getattr(content.get("args"), "__dict__", {}))
    if update_settings := detect_layout(checkpoint.state_dict).update_settings:
        file = StoredFile(path.name, content, checkpoint.state_dict)
        update_settings(file, checkpoint.converted_state, settings)
    values = [settings.input_settings, settings.architecture, settings.preprocessing]
    check_allowlist(values, "The checkpoint")
    return settings


def read_checkpoint(source: WeightsSource | Checkpoint, config: Config | None = None) -> Checkpoint:
    """Read a file, directory, URL or Hugging Face name. 'coco' means the published weights of `config`."""
    if isinstance(source, Checkpoint):
        return source
    if source == PUBLISHED_WEIGHTS_ALIAS and not os.path.isfile(source):
        return _read_published_weights(config)
    name = os.fspath(source)
    path, content = _load_file(name)
    state_dict = _extract_state_dict(name, content)
    try:
        checkpoint = Checkpoint(name, path, state_dict, content)
        checkpoint.settings = _read_settings(checkpoint)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (TypeError, KeyError, AttributeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{name} has invalid model metadata ({summarize_error(error)})."
        ) from error
    # Older releases of mmengine stored these with the weights.
    for key in ("data_preprocessor.mean", "data_preprocessor.std"):
        if key in state_dict:
            checkpoint.settings.input_settings[key] = state_dict.pop(key).flatten().tolist()
    return checkpoint


class CheckpointReader:
    """Reads each source once, until `clear` frees the checkpoints."""

    def __init__(self) -> None:
        self._checkpoints: dict[str, Checkpoint] = {}

    def read(self, source: WeightsSource, config: Config | None = None) -> Checkpoint:
        name = os.fspath(source)
        if name not in self._checkpoints:
            self._checkpoints[name] = read_checkpoint(source, config)
        return self._checkpoints[name]

    def clear(self) -> None:
        self._checkpoints.clear()


def _read_published_weights(config: Config | None) -> Checkpoint:
    if config is None:
        raise InputError(
            f"weights={PUBLISHED_WEIGHTS_ALIAS!r} means the published weights of a config, "
            "so give the config too."
        )
    error_messages = []
    for source in get_published_sources(config):
        try:
            return read_checkpoint(source)
        except InputError as error:
            error_messages.append(str(error))
    raise InputError(" ".join(error_messages))
