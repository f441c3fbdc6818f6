"""The data sets in a config, including those nested in wrappers."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from mmengine import Config

from ..files import Paths, as_paths

PLUGIN_DATASET_TYPE = "CocoFolderDataset"
SPLIT_NAMES = ("train", "val", "test")
_SEGMENT_LOADERS = ("LoadSegments", "mmdet.LoadSegments")
# The keys that a run adds to `metainfo` after it has scanned the data.
_RESOLVED_KEYS = ("classes", "ignored_classes", "things", "pixel_range", "split_from")


def _walk_datasets(dataset: Any) -> Iterator[dict]:
    if isinstance(dataset, dict):
        yield dataset
        for child in [dataset.get("dataset"), *dataset.get("datasets", ())]:
            yield from _walk_datasets(child)


def get_datasets(config: Config | dict, *splits: str) -> list[dict]:
    """Return the data sets of `splits`, with each wrapper before the data sets that it wraps."""
    loaders = [config.get(f"{split}_dataloader") for split in splits]
    return [
        dataset
        for loader in loaders
        if isinstance(loader, dict)
        for dataset in _walk_datasets(loader.get("dataset"))
    ]


def get_plugin_datasets(config: Config | dict, *splits: str) -> list[dict]:
    """Return the data sets of `splits` that have the type `PLUGIN_DATASET_TYPE`."""
    types = PLUGIN_DATASET_TYPE, f"mmdet.{PLUGIN_DATASET_TYPE}"
    return [dataset for dataset in get_datasets(config, *splits) if dataset.get("type") in types]


def get_pipelines(config: Config, *splits: str) -> list[list]:
    """Return the pipelines of `splits`. Those of one split are in execution order."""
    datasets = reversed(get_datasets(config, *splits))
    return [dataset["pipeline"] for dataset in datasets if "pipeline" in dataset]


def get_pipeline_variables(config: Config) -> dict[str, list]:
    """Return copies of the config file's variables such as `train_pipeline`."""
    names = [name for name in config if name.endswith("_pipeline") and name != "tta_pipeline"]
    return {name: deepcopy(config[name]) for name in names}


def propagate_pipelines(config: Config, previous_variables: Mapping[str, list]) -> None:
    """Copy each changed pipeline variable into the data sets that still hold its previous value."""
    variables = get_pipeline_variables(config)
    for name in variables.keys() & previous_variables.keys():
        for split_pipelines in (get_pipelines(config, split) for split in SPLIT_NAMES):
            for pipeline in split_pipelines:
                if pipeline == previous_variables[name] and variables[name] not in split_pipelines:
                    pipeline[:] = deepcopy(variables[name])


def loads_masks(*pipelines: Iterable[Any]) -> bool:
    """Return whether a transform in any of `pipelines` loads instance or panoptic masks."""
    return any(
        transform.get("with_mask") or transform.get("type") in _SEGMENT_LOADERS
        for pipeline in pipelines
        for transform in pipeline
        if isinstance(transform, Mapping)
    )


def is_resolved(dataset: dict) -> bool:
    """Return whether `metainfo` holds the results of a run's data scan, as in a resolved config."""
    return "ignored_classes" in (dataset.get("metainfo") or {})


def _clear_resolved_metainfo(config: Config, dataset: dict) -> None:
    metainfo = dataset["metainfo"]
    if not metainfo["ignored_classes"] and config.get("classes") == list(metainfo["classes"]):
        config.classes = None  # They came from the data, and were not set by the user.
    dataset["metainfo"] = {
        key: value for key, value in metainfo.items() if key not in _RESOLVED_KEYS
    }
    dataset.pop("left_out", None)


def as_data_root(data: Paths) -> str | list[str]:
    """Convert paths to a `data_root` value: a string for one directory, or else a list."""
    directories = list(map(str, data if isinstance(data, (list, tuple)) else [data]))
    return directories[0] if len(directories) == 1 else directories


def as_absolute_data_root(data: Paths) -> str | list[str]:
    return as_data_root(list(map(os.path.abspath, as_paths(data))))


def _update_data_root(config: Config, dataset: dict, root: str | list[str]) -> None:
    """Point `dataset` to `root`, unless it has a `data_root` that differs from the config's."""
    previous_root = dataset.get("default_root") or root
    has_moved = as_absolute_data_root(previous_root) != as_absolute_data_root(root)
    if has_moved and is_resolved(dataset):
        _clear_resolved_metainfo(config, dataset)
    if dataset.get("data_root") == previous_root:
        dataset["data_root"] = root


def propagate_dataset_settings(config: Config) -> None:
    """Copy the config's `data_root` and `classes` into our data sets, so that they need no runner."""
    root = config.get("data_root") and as_data_root(config.data_root)
    for split in SPLIT_NAMES:
        for dataset in get_plugin_datasets(config, split):
            if root:
                _update_data_root(config, dataset, root)
            dataset.update(default_root=root, classes=config.get("classes"))
            if "crowds_as_objects" in config:
                dataset["crowds_as_objects"] = config.crowds_as_objects
            if split == "test":
                dataset.setdefault("split", split)
