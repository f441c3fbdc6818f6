"""Overrides in a `Config` that comes from outside this package.

MMDetection's scripts and APIs merge `--cfg-options` into a `Config`, and pass on only the `Config`.
`compat/config_hooks.py` therefore records them in the object. Only entry points that receive such
a `Config` read the record. They pass `Overrides` on as an argument.
"""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

from mmengine import Config

from .configs import CONFIG_DIRECTORY, get_built_in_config
from .datasets import get_pipeline_variables, propagate_dataset_settings, propagate_pipelines
from .overrides import Overrides

_RECORD_ATTRIBUTE = "_override_record"


class _Record(NamedTuple):
    overrides: Overrides
    pipeline_variables: Mapping[str, list]  # As they were last propagated to the data sets.


def attach_overrides(config: Config, overrides: Overrides) -> None:
    """Record `overrides` in `config`, and from then on any options that are merged into it."""
    vars(config)[_RECORD_ATTRIBUTE] = _Record(overrides, get_pipeline_variables(config))


def get_overrides(config: Config) -> Overrides:
    """Return the overrides that are recorded in `config`. An MMDetection config has none."""
    record = vars(config).get(_RECORD_ATTRIBUTE)
    return record.overrides if record else Overrides(original=config.to_dict())


def detach_overrides(config: Config) -> tuple[Config, Overrides]:
    """Return a copy of `config` that has no record, and the overrides that were recorded."""
    overrides = get_overrides(config)
    config = deepcopy(config)
    if record := vars(config).pop(_RECORD_ATTRIBUTE, None):
        propagate_pipelines(config, record.pipeline_variables)  # A program may have assigned one.
    return config, overrides


def on_config_created(config: Config) -> None:
    if config.get("runner_type") == "DetectionJob":
        base_name = config.get("based_on")
        if base_name and Path(config.filename or "").resolve().parent != CONFIG_DIRECTORY.resolve():
            propagate_pipelines(config, get_pipeline_variables(get_built_in_config(base_name)))
        attach_overrides(config, Overrides(original=config.to_dict()))
    propagate_dataset_settings(config)


def on_options_merged(config: Config, options: dict) -> None:
    if record := vars(config).get(_RECORD_ATTRIBUTE):
        propagate_pipelines(config, record.pipeline_variables)
        attach_overrides(config, record.overrides.with_values(options))
    propagate_dataset_settings(config)
