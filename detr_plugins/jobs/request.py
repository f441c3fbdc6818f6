"""A user's request: a config, its overrides, and a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from mmengine import Config

from ..checkpoints.reading import CheckpointReader
from ..configuration import accessors
from ..configuration.datasets import get_plugin_datasets, is_resolved
from ..configuration.override_tracking import detach_overrides
from ..configuration.overrides import Overrides, apply_defaults, apply_overrides
from ..errors import InputError, format_suggestion

BATCH_SIZE_KEY = "train_dataloader.batch_size"
LR_KEY = "optim_wrapper.optimizer.lr"


def update_record(record: Any, settings: Mapping[str, Any], section_name: str) -> Any:
    """Return the named tuple `record` with the `settings` of a config's section."""
    for key in settings.keys() - set(record._fields):
        raise InputError(
            f"{section_name}.{key} is not a setting.{format_suggestion(key, record._fields)}"
        )
    return record._replace(**settings)


class Recipe(NamedTuple):
    """The few choices from which many settings follow. Its fields are the keys of a config's `recipe`."""

    fine_tune: bool = False
    epochs: int | None = None
    minutes: float | None = None
    size: int | None = None  # The long side, in pixels.
    patience: int | None = None
    tile: int | None = None  # In pixels. 0 means whole images, even for tiled weights.
    short_run: bool | None = None  # None decides by the number of steps.
    augment: bool | None = None  # False leaves only flips. None lets a short run decide.

    def get_set_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        fields = self._asdict().items()
        return {name: value for name, value in fields if value != self._field_defaults[name]}

    def to_options(self) -> dict[str, Any]:
        """Return the set fields by dotted key, as `Overrides` and checkpoints name them."""
        return {f"recipe.{name}": value for name, value in self.get_set_fields().items()}


@dataclass(frozen=True)
class Request:
    """The input of a training or test job, from `mim`, the command or Python.

    Attributes:
        config: It has the `overrides` applied, and no `recipe` key.
        saves_options: Checkpoints store the overrides for resuming. Any run with a recipe does.
        allows_new_work_dir: If `work_dir` holds another run, use a new directory, and raise no error.
        reader: It holds the checkpoints that have been read for this request.
    """

    config: Config
    overrides: Overrides
    recipe: Recipe = field(default_factory=Recipe)
    saves_options: bool = False
    allows_new_work_dir: bool = True
    reader: CheckpointReader = field(default_factory=CheckpointReader)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Create a request from a `Config` into which the caller may have merged options."""
        return cls(*detach_overrides(config))._move_recipe_from_config()

    def _move_recipe_from_config(self) -> Self:
        if "recipe" not in self.config:
            return self
        settings = self.config.pop("recipe")
        recipe = Recipe() if settings is None else update_record(self.recipe, settings, "recipe")
        return replace(self, recipe=recipe, saves_options=True)

    @property
    def has_resolved_config(self) -> bool:
        """Whether a run wrote the config file, or the one that it inherits from."""
        return any(map(is_resolved, get_plugin_datasets(self.overrides.original, "train")))

    @property
    def has_built_in_recipe(self) -> bool:
        """Whether the config inherits a built-in one, so that any difference from it is the user's."""
        return bool(self.config.get("based_on")) and not self.has_resolved_config

    def get_user_value(self, key: str, default: Any = None) -> Any:
        """Return the value that the user set at the dotted `key`, or `default`.

        The values in MMDetection's configs and in resolved configs are another recipe's.
        """
        if self.has_built_in_recipe:
            is_user_value = accessors.is_user_override(self.config, self.overrides, key)
        else:
            is_user_value = self.overrides.contains(key)
        value = accessors.get_value(self.config, key) if is_user_value else None
        return default if value is None else value

    def with_config(self, config: Config) -> Self:
        return replace(self, config=config)

    def with_recipe(self, recipe: Recipe) -> Self:
        """Return a copy in which the set fields of `recipe` are the user's overrides."""
        return replace(
            self,
            overrides=self.overrides.with_values(recipe.to_options()),
            recipe=self.recipe._replace(**recipe.get_set_fields()),
            saves_options=True,
        )

    def with_overrides(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the user's `values` at their dotted keys."""
        config, overrides = apply_overrides(self.config, self.overrides, values)
        return replace(self, config=config, overrides=overrides)._move_recipe_from_config()

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with `defaults` at their dotted keys, except where the user has an override."""
        return self.with_config(apply_defaults(self.config, self.overrides, defaults))
