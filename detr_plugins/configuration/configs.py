"""Finding, loading and writing configs, and editing a model's config."""

import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from mmengine import Config

from ..errors import InputError, format_suggestion
from ..outputs import OutputType, check_output, write_text

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IS_WHEEL = (_PACKAGE_DIRECTORY / "configs").is_dir()  # A checkout has them beside the package.
CONFIG_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parent) / "configs"
BASE_PREFIX = "detr_plugins::"  # `compat/patches.py` makes mmengine resolve it in `_base_`.
_EXAMPLE_SETTINGS = """# data_root = "my_data"
# train_cfg = dict(max_epochs=12)
# train_dataloader = dict(batch_size=4)
"""

type ConfigSource = str | os.PathLike | Config


def list_built_in_configs() -> list[str]:
    return sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.py"))


def find_base_config(base: str) -> Path:
    """Return the path of the built-in config for a `base` such as `detr_plugins::dino_r50.py`."""
    path = CONFIG_DIRECTORY / base.removeprefix(BASE_PREFIX)
    if not path.is_file():
        bases = [f"{BASE_PREFIX}{name}.py" for name in list_built_in_configs()]
        raise InputError(
            f"_base_ = {base!r} is not a built-in config.{format_suggestion(base, bases)}"
        )
    return path


def _read_config_file(path: object) -> Config:
    try:
        return Config.fromfile(str(path))
    except (SyntaxError, OSError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from error


@cache
def get_built_in_config(name: str) -> Config:
    """Return a config of this package or MMDetection. It is cached, so callers must not modify it."""
    if name.startswith("mmdet::"):
        return _read_config_file(files("mmdet") / ".mim/configs" / name.removeprefix("mmdet::"))
    if not (CONFIG_DIRECTORY / f"{name}.py").is_file():
        raise InputError(
            f"No config at {name}. Built-in configs: {', '.join(list_built_in_configs())}."
        )
    return _read_config_file(CONFIG_DIRECTORY / f"{name}.py")


def load_config(source: ConfigSource) -> Config:
    """Return a config that the caller may modify.

    Args:
        source: A `Config`, a path, a built-in name, or the name of an MMDetection config, such as
            `mmdet::detr/detr_r50_8xb2-150e_coco.py`.
    """
    if isinstance(source, Config):
        return deepcopy(source)
    if os.path.isfile(source):
        return _read_config_file(source)
    return deepcopy(get_built_in_config(str(source)))


def uses_set_prediction_detector(config: Config) -> bool:
    return config.model.type == "SetPredictionDetector"


def _find_heads(node: object) -> Iterator[dict]:
    """Yield every section of a model's config, ours or MMDetection's, that has `num_classes`."""
    if isinstance(node, dict):
        if "num_classes" in node:
            yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _find_heads(child)


def get_num_classes(model: dict) -> int:
    return next((head["num_classes"] for head in _find_heads(model)), 80)


def set_num_classes(model: dict, num_classes: int) -> None:
    for head in _find_heads(model):
        head["num_classes"] = num_classes


def strip_weight_initialization(model: Any) -> Any:
    """Return a copy of a model's config without the keys that would read or download weights."""
    if isinstance(model, (list, tuple)):
        return type(model)(strip_weight_initialization(item) for item in model)
    if not isinstance(model, Mapping):
        return model
    return {
        key: strip_weight_initialization(item)
        for key, item in model.items()
        if key not in ("init_cfg", "pretrained")
    }


def write_child_config(name: str, path: Path) -> None:
    """Write a short config that inherits a built-in one, and contains no machine-specific path."""
    names = list_built_in_configs()
    if name not in names:
        raise InputError(f"{name} is not a built-in config.{format_suggestion(name, names)}")
    if path.suffix != ".py":
        raise InputError(f"The config's file name must end in .py, but is {path}.")
    check_output(path, OutputType.NEW_FILE, option="file name")
    write_text(
        path, f'_base_ = "{BASE_PREFIX}{name}.py"\n\n{_EXAMPLE_SETTINGS}', OutputType.NEW_FILE
    )
