"""The types that describe a model family's checkpoints, and helpers that identify their configs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..configuration.configs import list_built_in_configs
from ..errors import InputError

StateDict = dict[str, Tensor]
ModelSettings = dict[str, Any]  # Config values, by dotted key under `model`.
# Regular expressions and their replacements, applied to each key in order. None drops the key.
KeyRules = Sequence[tuple[str, str | None]]

DEFAULT_POSITIONS_TYPE = "SinePositions"


@dataclass
class StoredSettings:
    """The model settings that a checkpoint stores, in the terms of this package's configs."""

    dilation: bool | None = None  # Whether the backbone is DC5. None if that is unknown.
    num_proposals: int | None = None  # Of a two-stage model.
    logit_names: list[str] | None = None  # One class name for each logit.
    ambiguous_class_names: list[str] | None = None  # Names whose logit indices are unknown.
    spare_rows: int = 0  # The number of logits without a class, after those of `logit_names`.
    preprocessing: list[dict] | None = None  # The test-time resize transforms.
    # The input normalization and positional encoding that the weights were trained with.
    input_settings: ModelSettings = field(default_factory=dict)
    config_name: str | None = None  # A built-in config, which `architecture` makes the saved model.
    architecture: ModelSettings = field(default_factory=dict)


ConfigIdentifier = Callable[[StateDict, StoredSettings], str]  # Returns a config's name or path.
HfConfigParser = Callable[[Mapping[str, Any]], ModelSettings]


class StoredFile(NamedTuple):
    name: str
    content: Mapping[str, Any]  # The whole file, or the config.json in its directory.
    state_dict: StateDict  # With the file's keys.


class KeyLayout(NamedTuple):
    """One project's state-dict keys, and their conversion to this package's.

    Attributes:
        key_pattern: A regular expression that matches a key only in this project's files.
        rules: The key replacements.
        convert_tensors: Makes the changes that `rules` cannot express, after them.
        update_settings: Fills in the settings, given the converted state dict. It may drop tensors
            that the model never uses.
    """

    key_pattern: str
    rules: KeyRules
    convert_tensors: Callable[[StateDict], StateDict] | None = None
    update_settings: Callable[[StoredFile, StateDict, StoredSettings], None] | None = None


class MMDetVariant(NamedTuple):
    config_name: str  # The built-in config.
    updates: ModelSettings  # The changes to that config.
    consumed_keys: Sequence[str]  # The MMDetection settings that these two account for.


class MMDetModel(NamedTuple):
    """MMDetection's implementation of a family.

    Attributes:
        type: The detector's registered type.
        config_path: The MMDetection config whose settings equal the family's `example_config`.
        select_variant: Chooses the built-in config, given a model's settings by dotted key.
    """

    type: str
    config_path: str
    select_variant: Callable[[Mapping[str, Any]], MMDetVariant] | None = None


@dataclass(frozen=True)
class Family:
    """The checkpoints of one paper.

    Attributes:
        example_config: The config that the tests run through every code path.
        signature_keys: Keys that its weights have. No earlier paper's weights have all of them.
        identify_config: Chooses the config of weights that store none.
        layouts: Other projects' key layouts.
        hf_config_parsers: By `model_type`, functions that convert a Hugging Face config.json to
            updates of `example_config`.
        mmdet_model: MMDetection's implementation, if it has one.
        positions_type: The positional encoding. A stored temperature or offset applies only to it.
    """

    example_config: str
    signature_keys: Sequence[str]
    identify_config: ConfigIdentifier
    layouts: Sequence[KeyLayout] = ()
    hf_config_parsers: Mapping[str, HfConfigParser] = field(default_factory=dict)
    mmdet_model: MMDetModel | None = None
    positions_type: str = DEFAULT_POSITIONS_TYPE


# The first match is used, so deeper backbones come first.
_BACKBONES_BY_KEY = {
    "backbone.layer3.22.conv3.weight": "r101",
    "backbone.layer3.5.conv3.weight": "r50",
    "backbone.stages.2.blocks.17.attention.query.weight": "dpt_medium",
    "backbone.stages.2.blocks.5.attention.query.weight": "dpt_small",
    "backbone.stages.2.blocks.1.attention.query.weight": "dpt_tiny",
}


def raise_unidentified(state_dict: StateDict, settings: StoredSettings) -> str:
    raise InputError("The weights do not identify a model. Give its config as well.")


def identify_by_backbone(template: str, state_dict: StateDict, settings: StoredSettings) -> str:
    """Return the built-in config that `template` names for these weights.

    Args:
        template: A config name with the fields {backbone} and {dc5}, which becomes "_dc5" or "".
    """
    backbone = next((name for key, name in _BACKBONES_BY_KEY.items() if key in state_dict), None)
    if backbone is None:
        return raise_unidentified(state_dict, settings)
    name = template.format(backbone=backbone, dc5="_dc5" if settings.dilation else "")
    is_single_scale = "neck.convs.1.conv.weight" not in state_dict
    is_resnet = backbone.startswith("r")
    if settings.dilation is None and is_single_scale and is_resnet:
        raise InputError(
            f"The model could be {name} or its DC5 variant, whose weights have the same shapes. "
            "Give its config as well."
        )
    if name not in list_built_in_configs():
        raise InputError(f"The weights match {name}, which is not built in. Give its config.")
    return name


def count_keys(state_dict: StateDict, pattern: str) -> int:
    """Count the keys that match all of the regular expression `pattern`."""
    return sum(bool(re.fullmatch(pattern, key)) for key in state_dict)
