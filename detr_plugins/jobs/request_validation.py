"""The checks of a request that need neither its labels nor its weights."""

from dataclasses import replace

from ..acceleration.execution_plan import choose_dtype
from ..configuration import accessors
from ..configuration.datasets import SPLIT_NAMES, get_plugin_datasets
from ..configuration.input_size import check_size, check_tile, round_to_multiple
from ..configuration.override_validation import check_override_keys, describe_unused_variables
from ..configuration.overrides import flatten_keys
from ..errors import InputError
from ..ops.devices import choose_device
from ..validation import check_count, check_positive
from .dataset_overrides import apply_data_root
from .request import Recipe, Request

_COUNT_KEY_SUFFIXES = (
    ".batch_size",
    "train_cfg.max_epochs",
    "train_cfg.val_interval",
    ".accumulative_counts",
)
_RECIPE_CHECKS = {
    "epochs": check_count,
    "minutes": check_positive,
    "size": check_size,
    "patience": check_count,
}
# Other hooks rely on these. MMDetection's configs, and those that earlier releases resolved, lack them.
_REQUIRED_HOOKS = {
    "default_hooks.history": {"type": "HistoryHook"},
    "default_hooks.catching_up": {"type": "CatchUpHook"},
    "default_hooks.statistics": {"type": "RunningStatisticsHook"},
    "default_hooks.labels": {"type": "LabelsForDrawingHook"},
}


def _check_recipe(recipe: Recipe) -> None:
    for name, check in _RECIPE_CHECKS.items():
        if (value := getattr(recipe, name)) is not None:
            check(name, value)
    check_tile(recipe.tile)
    for name in ("fine_tune", "short_run", "augment"):
        if not isinstance(value := getattr(recipe, name), bool | None):
            raise InputError(f"recipe.{name} must be True or False, not {value!r}.")
    if recipe.minutes and recipe.epochs:
        raise InputError(f"Give epochs={recipe.epochs} or minutes={recipe.minutes}, not both.")


def _normalize_recipe(request: Request) -> tuple[Recipe, list[str]]:
    recipe = request.recipe
    if recipe.fine_tune and request.overrides.contains("train_cfg.max_epochs"):
        recipe = recipe._replace(epochs=request.config.train_cfg.max_epochs)
    multiple = accessors.get_pad_size_divisor(request.config)
    if not recipe.size or recipe.size % multiple == 0:
        return recipe, []
    size = round_to_multiple(recipe.size, multiple)
    return recipe._replace(size=size), [f"The size is rounded to {size}, a multiple of {multiple}."]


def validate_request(request: Request) -> tuple[Request, list[str]]:
    """Return the normalized request and notes for the log. Raise `InputError` for an invalid setting."""
    config = request.config
    overrides = request.overrides
    check_override_keys(overrides)
    choose_dtype(config.get("precision"), choose_device(config.get("device")))
    for key, value in flatten_keys(config.to_dict()):
        if key.endswith(_COUNT_KEY_SUFFIXES):
            check_count(key, value)
    _check_recipe(request.recipe)
    notes = describe_unused_variables(config, overrides)

    config = apply_data_root(config, overrides)
    for key in ("classes", "pixel_range", "crowds_as_objects"):
        if overrides.contains(key) and not get_plugin_datasets(config, *SPLIT_NAMES):
            raise InputError(
                f"{key} has no effect on this config's own data sets. Also set data_root, or --data."
            )
    recipe, recipe_notes = _normalize_recipe(request)
    request = replace(request, config=config, recipe=recipe)
    return request.with_defaults(_REQUIRED_HOOKS), notes + recipe_notes
