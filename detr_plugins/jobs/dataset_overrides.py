"""Applying `data_root` to a config's data sets, and storing in them what the data determines."""

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine import Config

from ..configuration import accessors, datasets
from ..configuration.configs import set_num_classes
from ..configuration.datasets import (
    PLUGIN_DATASET_TYPE,
    SPLIT_NAMES,
    get_plugin_datasets,
    propagate_dataset_settings,
)
from ..configuration.overrides import Overrides
from ..data.dataset_spec import DatasetSpec
from ..data.run_data import LoadedDataset, RunData, load_splits
from ..errors import InputError

_PATH_KEYS = ("data_root", "ann_file", "data_prefix")
_KEYS_KEPT_IN_CONVERSION = ("pipeline", "test_mode", "filter_cfg", "indices")


def _convert_coco_dataset(dataset: dict) -> None:
    """Turn the config of MMDetection's `CocoDataset` into that of this package's data set, in place."""
    dataset_type = accessors.get_type_name(dataset)
    if dataset_type != "CocoDataset":
        raise InputError(
            f"data_root cannot be applied to a {dataset_type}. Set that data set's paths, or use {PLUGIN_DATASET_TYPE}."
        )
    settings = {key: dataset[key] for key in _KEYS_KEPT_IN_CONVERSION if key in dataset}
    dataset.clear()
    dataset.update(settings, type=PLUGIN_DATASET_TYPE)


def _is_under_data_root(dataset: dict) -> bool:
    spec = DatasetSpec.from_config(dataset)
    paths = [Path(os.path.abspath(root / spec.ann_file)) for root in spec.roots]
    return all(
        any(path.exists() and path.is_relative_to(os.path.abspath(root)) for path in paths)
        for root in spec.default_roots
    )


def _clear_dataset_paths(config: Config, split: str) -> None:
    """Make the split's data set follow `data_root`, in place."""
    leaves = [
        dataset
        for dataset in datasets.get_datasets(config, split)
        if not {"dataset", "datasets"} & set(dataset)
    ]
    if len(leaves) > 1:
        raise InputError(
            f"data_root has no effect: each data set of {split}_dataloader.dataset sets its directory."
        )
    for dataset in leaves:
        if dataset not in get_plugin_datasets(config, split):
            _convert_coco_dataset(dataset)
            if split != "train":
                metric = (config.get(f"{split}_evaluator") or {}).get("metric", "bbox")
                config[f"{split}_evaluator"] = {"type": "DetectionMetric", "metric": metric}
        for key in _PATH_KEYS:
            dataset.pop(key, None)


def apply_data_root(config: Config, overrides: Overrides) -> Config:
    """Return a copy in which an overridden `data_root` replaces the paths of the config file.

    This also holds for MMDetection's data sets, but not for a split whose paths are overridden too.
    """
    config = deepcopy(config)
    is_overridden = overrides.contains("data_root")
    if config.get("data_root"):
        config.data_root = datasets.as_absolute_data_root(config.data_root)
    elif is_overridden and config.data_root in ([], ()):
        raise InputError("data_root is an empty list. Give at least one directory.")
    propagate_dataset_settings(config)
    if not is_overridden or any(map(_is_under_data_root, get_plugin_datasets(config, "train"))):
        return config

    for split in SPLIT_NAMES:
        if not overrides.contains(*(f"{split}_dataloader.dataset.{key}" for key in _PATH_KEYS)):
            _clear_dataset_paths(config, split)
    propagate_dataset_settings(config)
    return config


def _set_mask_flags(config: Config, split: str) -> list[dict]:
    """Set `masks` in the split's data sets if its pipelines or metrics need masks, and return them."""
    has_mask_pipeline = datasets.loads_masks(*datasets.get_pipelines(config, split))
    split_datasets = get_plugin_datasets(config, split)
    for dataset in split_datasets:
        dataset["masks"] = (
            dataset.get("masks") or has_mask_pipeline or accessors.evaluates_masks(config, split)
        )
    return split_datasets


def read_splits(config: Config, splits: Sequence[str]) -> dict[str, list[LoadedDataset]]:
    return load_splits({split: _set_mask_flags(deepcopy(config), split) for split in splits})


def get_configured_classes(config: Config, split: str) -> Any:
    """Return the top-level `classes`, or those in `metainfo` of the split's only unresolved data set."""
    class_lists = [
        (dataset.get("metainfo") or {}).get("classes")
        for dataset in get_plugin_datasets(config, split)
        if not datasets.is_resolved(dataset)
    ]
    return config.get("classes") or (class_lists[0] if len(class_lists) == 1 else None)


def resolve_datasets(config: Config, data: RunData) -> Config:
    """Return a copy whose data sets have this run's classes and images under any runner."""
    config = deepcopy(config)
    config.classes = data.classes
    set_num_classes(config.model, len(data.classes))
    metainfo = {
        "classes": tuple(data.classes),
        "ignored_classes": data.ignored_classes,
        "pixel_range": data.pixel_range and list(data.pixel_range),
    }
    for split in SPLIT_NAMES:
        split_datasets = _set_mask_flags(config, split)
        for dataset in split_datasets:
            dataset["metainfo"] = {**(dataset.get("metainfo") or {}), **metainfo}
            if dataset.get("panoptic"):
                dataset["metainfo"]["things"] = config.model.test_cfg["things"] = (
                    data.get_thing_labels()
                )
        for dataset, loaded in zip(split_datasets, data.splits.get(split, ()), strict=False):
            dataset["left_out"] = list(loaded.excluded_hashes)
    propagate_dataset_settings(config)
    return config
