"""The user's overrides of a config, and the functions that change a config by dotted keys."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mmengine import Config

from .datasets import get_pipeline_variables, propagate_dataset_settings, propagate_pipelines


def flatten_keys(tree: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf in the nested mapping `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_within(key: str, parent_keys: Iterable[str]) -> bool:
    """Return whether the dotted `key` equals one of `parent_keys`, or is nested in one."""
    return any(f"{key}.".startswith(f"{parent}.") for parent in parent_keys)


@dataclass(frozen=True)
class Overrides:
    """The values that a user set on top of a config file, by arguments or by `--cfg-options`."""

    values: Mapping[str, Any] = field(default_factory=dict)  # By dotted key.
    original: dict[str, Any] = field(default_factory=dict)  # The config without `values`.

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def select(self, *keys: str) -> dict[str, Any]:
        """Return the overridden values at or under `keys`, by the dotted key of each leaf."""
        return {key: value for key, value in flatten_keys(self.values) if is_within(key, keys)}

    def contains(self, *keys: str) -> bool:
        """Return whether a value at or under one of `keys` is overridden."""
        return bool(self.select(*keys))

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return replace(self, values={**self.values, **deepcopy(values)})


def apply_overrides(
    config: Config, overrides: Overrides, values: Mapping[str, Any]
) -> tuple[Config, Overrides]:
    """Return `config` with the user's `values` merged into a copy, and `overrides` with them added."""
    config = deepcopy(config)
    previous_pipelines = get_pipeline_variables(config)
    values = deepcopy(dict(values))  # Merging removes their `_delete_` keys.
    config.merge_from_dict(values)
    propagate_pipelines(config, previous_pipelines)
    propagate_dataset_settings(config)
    return config, overrides.with_values(values)


def replace_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with `values` at their dotted keys. Dictionaries are not merged."""
    config = deepcopy(config)
    for key, value in values.items():
        *section_names, name = key.split(".")
        section: Any = config
        for section_name in section_names:
            if section.get(section_name) is None:
                section[section_name] = {}
            section = section[section_name]
        section[name] = deepcopy(value)
    return config


def apply_defaults(config: Config, overrides: Overrides, defaults: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with `defaults` at their dotted keys, except where `overrides` has a value."""
    config = replace_values(config, defaults)
    config.merge_from_dict(deepcopy(overrides.select(*defaults)))
    return config
