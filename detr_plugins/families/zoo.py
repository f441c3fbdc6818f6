"""The model zoo: the published COCO weights of the built-in configs, from model-index.yml."""

from functools import cache
from typing import NamedTuple

import torch
import yaml
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope

from ..configuration.configs import (
    CONFIG_DIRECTORY,
    get_built_in_config,
    set_num_classes,
    strip_weight_initialization,
)
from ..configuration.overrides import flatten_keys
from ..errors import InputError

PUBLISHED_WEIGHTS_ALIAS = "coco"  # Accepted instead of a path.
# The settings that can distinguish two models whose parameters have the same shapes.
_STRUCTURE_KEYS = (
    "type",
    "backbone.type",
    "test_cfg.panoptic",
    "transformer.type",
    "transformer.queries.type",
    "transformer.refinement.type",
    "mask_head.type",
    "bbox_head.activation",
)


class ZooEntry(NamedTuple):
    name: str
    scores: dict[str, float]  # The published metrics.
    sources: list[str]  # A Hugging Face name, a URL, or both.
    download_page: str | None  # For a manual download.


@cache
def load_zoo() -> dict[str, ZooEntry]:
    """Return the entries by config name."""
    index_path = CONFIG_DIRECTORY.parent / "model-index.yml"  # In a source checkout.
    if not index_path.is_file():
        index_path = CONFIG_DIRECTORY.parents[1] / "detr-plugins" / "model-index.yml"
    entries = {}
    for model in yaml.safe_load(index_path.read_bytes())["Models"]:
        name = model["Name"]
        scores = {}
        for result in model.get("Results", ()):
            scores.update(result["Metrics"])
        sources = [source for source in (model.get("Hub"), model.get("Weights")) if source]
        entries[name] = ZooEntry(name, scores, sources, model.get("Download page"))
    return entries


def _get_structure(config: Config) -> list:
    settings = dict(flatten_keys(config.model))
    return [settings.get(key) for key in _STRUCTURE_KEYS]


def _compute_parameter_shapes(config: Config) -> dict[str, torch.Size]:
    """Return the shapes by name, with fixed numbers of classes and queries, and no denoising."""
    model = Config({"model": strip_weight_initialization(config.model)}).model
    set_num_classes(model, 2)
    model.get("transformer", {})["num_queries"] = 30
    model.pop("denoising", None)
    with torch.device("meta"), DefaultScope.overwrite_default_scope("mmdet"):
        return {name: tensor.shape for name, tensor in MODELS.build(model).named_parameters()}


def find_closest_builtin_config(config: Config, allow_other_sizes: bool = False) -> str | None:
    """Return the built-in config with the same architecture, or else `config.based_on`.

    Args:
        allow_other_sizes: If there is neither, accept the same modules in other widths and depths.
    """
    base_name = config.get("based_on")
    structure = _get_structure(config)
    get_shapes = cache(lambda: _compute_parameter_shapes(config))
    similar_names = []
    for name in sorted(load_zoo(), key=lambda name: name != base_name):
        candidate = get_built_in_config(name)
        if _get_structure(candidate) != structure:
            continue
        if candidate.model == config.model or _compute_parameter_shapes(candidate) == get_shapes():
            return name
        similar_names.append(name)
    return base_name or (similar_names[0] if similar_names and allow_other_sizes else None)


def get_published_sources(config: Config) -> list[str]:
    """Return the Hugging Face name and URL of the config's published weights, in order of preference."""
    entry = load_zoo().get(find_closest_builtin_config(config) or "")
    if entry is None or not (entry.sources or entry.download_page):
        raise InputError(
            "No COCO weights are published for a model with these modules and sizes. "
            "`detr-plugins models` lists the published ones: give one by its name or URL."
        )
    if not entry.sources:
        raise InputError(
            f"The weights of {entry.name} have no direct link. "
            f"Download them from {entry.download_page}, and give the file."
        )
    return entry.sources
