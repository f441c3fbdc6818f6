"""Choosing a job's tile size, and changing its config to train, validate and test in tiles."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine import Config, ConfigDict

from ..checkpoints.reading import Checkpoint
from ..configuration import accessors
from ..configuration.datasets import SPLIT_NAMES, get_pipelines, get_plugin_datasets
from ..configuration.input_size import keeps_aspect_ratio, round_to_multiple
from ..errors import InputError, format_count
from ..structures.annotations import Annotations
from ..structures.tiles import count_tiles_per_epoch
from .finetuning_resize import BASE_SIDE
from .model_probes import measure_finest_stride
from .request import Request

_TILE_LOADER = "LoadRandomTile"
_IMAGE_LOADERS = ("LoadImageFromFile", "LoadLabelledImage", _TILE_LOADER)
_SAMPLERS = ("DefaultSampler", "InfiniteSampler", "TileSampler")
_LOOP_TYPES = {"val": "ValLoop", "test": "TestLoop"}
_CELLS_PER_TILE = 4  # Along each axis, in the grid that counts objects.
_MIN_OBJECT_STRIDES = (
    4 / 3
)  # Below this size, in strides of the finest feature map, tiles are advised.
_MAX_STRIDE = 32
_MIN_DOWNSCALING = 1.5  # With less, tiles would enlarge the objects too little.


def get_configured_tile(config: Config) -> int | None:
    """Return the tile size that the training pipeline of a resolved config has."""
    transforms = accessors.get_transforms(config, "train")
    loaders = (step for step in transforms if accessors.get_type_name(step) == _TILE_LOADER)
    return next((loader["tile"] for loader in loaders), None)


def _describe_tile(tile: int | None) -> str:
    return f"tiles of {tile} pixels" if tile else "whole images"


def choose_training_tile(request: Request, weights: Checkpoint | None, resumes: bool) -> int | None:
    """Return the user's tile size, or else the config's, or else that of the weights."""
    stored_tile = weights.metadata.tile if weights else None
    tile = request.recipe.tile
    if tile is None:
        tile = get_configured_tile(request.config)
    if tile is None and (resumes or not request.has_resolved_config):
        tile = stored_tile
    tile = tile or None
    if resumes and tile != stored_tile:
        raise InputError(
            f"A run on {_describe_tile(stored_tile)} cannot resume on {_describe_tile(tile)}, because "
            "its epochs and scores would change. Fine-tune its checkpoint with --weights instead."
        )
    return tile


def choose_tile_input_size(request: Request, tile: int, weights: Checkpoint | None) -> Request:
    """Return `request` with the size that tiles are resized to: the weights', or else their own."""
    config = request.config
    is_chosen = request.recipe.size or accessors.is_preprocessing_overridden(request.overrides)
    if is_chosen or tile == get_configured_tile(config) or not accessors.get_test_resize(config):
        return request
    size = None
    if weights and weights.metadata.tile == tile:
        weights.metadata.check_allowlist(weights.name, "preparation")
        size = accessors.get_long_edge(weights.metadata.preparation or ())
    size = round_to_multiple(size or tile, accessors.get_pad_size_divisor(config))
    return replace(request, recipe=request.recipe._replace(size=size))


def _check_split(config: Config, split: str, tile: int) -> None:
    """Raise `InputError` unless the split, if the config has it, can run in tiles."""
    if not config.get(f"{split}_dataloader"):
        return
    prefix = f"tile={tile} is not supported"
    advice = "To use whole images, give --tile 0, or recipe.tile=0."
    datasets = get_plugin_datasets(config, split)
    if not datasets:
        raise InputError(f"{prefix} with this config's own data sets. Set data_root, or --data.")
    if any(dataset.get("panoptic") for dataset in datasets):
        raise InputError(f"{prefix}: a panoptic model predicts one segment map for each image.")
    if "module" in config.model:
        raise InputError(f"{prefix} with test-time augmentation. {advice}")
    if split == "train":
        type_names = map(accessors.get_type_name, accessors.get_transforms(config, split))
        if sum(name in _IMAGE_LOADERS for name in type_names) != len(datasets):
            raise InputError(f"{prefix}: a training pipeline lacks LoadImageFromFile. {advice}")
        sampler_type = accessors.get_type_name(config.train_dataloader.get("sampler"))
        if sampler_type not in _SAMPLERS:
            raise InputError(f"{prefix} with train_dataloader.sampler={sampler_type}. {advice}")
    elif (loop_type := _get_untiled_loop(config, split)["type"]) != _LOOP_TYPES[split]:
        raise InputError(f"{prefix} with {split}_cfg.type={loop_type}. {advice}")


def check_training_tile(request: Request, tile: int) -> None:
    """Raise `InputError` for a setting that cannot be combined with tiles."""
    for split in SPLIT_NAMES:
        _check_split(request.config, split, tile)
    # In a resolved config, fine-tuning has set it.
    is_user_value = request.overrides.contains("validation_loss") or not request.has_resolved_config
    if request.config.get("validation_loss") and is_user_value:
        raise InputError(
            f"validation_loss=True is not supported with tile={tile}: validation merges the "
            "tiles' detections, which have no loss."
        )


def _get_untiled_loop(config: Config, split: str) -> dict[str, Any]:
    loop = {"type": _LOOP_TYPES[split], **(config.get(f"{split}_cfg") or {})}
    if accessors.get_type_name(loop) == f"Tiled{_LOOP_TYPES[split]}":
        loop["type"] = _LOOP_TYPES[split]
        loop.pop("tile", None)
    return loop


def _set_loop(config: Config, split: str, tile: int | None) -> None:
    if config.get(f"{split}_cfg") is None:
        return
    loop = _get_untiled_loop(config, split)
    if tile:
        loop.update(type=f"Tiled{loop['type']}", tile=tile)
    config[f"{split}_cfg"] = loop


def _set_training_loader(config: Config, tile: int | None) -> None:
    for pipeline in get_pipelines(config, "train"):
        for index, step in enumerate(pipeline):
            if accessors.get_type_name(step) not in _IMAGE_LOADERS:
                continue
            if tile:
                pipeline[index] = ConfigDict({**step, "type": _TILE_LOADER, "tile": tile})
            else:
                settings = {key: step[key] for key in step.keys() - {"tile", "object_prob"}}
                pipeline[index] = ConfigDict({**settings, "type": "LoadImageFromFile"})
    loader = config.train_dataloader
    sampler = {"type": "TileSampler", "tile": tile} if tile else {"type": "DefaultSampler"}
    loader.sampler = {**sampler, "shuffle": loader.sampler.get("shuffle", True)}
    # It groups by the whole images' aspect ratios, and would separate the tiles of one decode.
    if accessors.get_type_name(loader.get("batch_sampler")) == "AspectRatioBatchSampler":
        loader.batch_sampler = None


def apply_training_tile(request: Request, tile: int | None) -> Request:
    """Return a copy whose training, validation and test use tiles, or whole images for None."""
    config = deepcopy(request.config)
    if not (tile or get_configured_tile(config)):
        return request
    if tile:
        config.validation_loss = False
    _set_training_loader(config, tile)
    for split in _LOOP_TYPES:
        _set_loop(config, split, tile)
    return request.with_config(config)


def apply_test_tile(config: Config, tile: int | None) -> Config:
    """Return a copy that tests in tiles, or on whole images for None."""
    config = deepcopy(config)
    if tile:
        _check_split(config, "test", tile)
    _set_loop(config, "test", tile)
    return config


def estimate_max_objects_per_tile(annotation_sets: Sequence[Annotations], tile: int) -> int:
    """Return the most object centers in a square of 1.25 tiles, on a grid. Any tile lies in one."""
    offsets = np.array(list(np.ndindex(_CELLS_PER_TILE + 1, _CELLS_PER_TILE + 1)))
    max_count = 0
    for annotations in annotation_sets:
        centers = annotations.xywh_boxes[:, :2] + annotations.xywh_boxes[:, 2:] / 2
        cells = (centers * _CELLS_PER_TILE // tile).astype(int).clip(0)
        for image_index in range(len(annotations.images)):
            image_cells = cells[annotations.get_object_slice(image_index)]
            if len(image_cells) > max_count:
                squares = (image_cells[:, None] + offsets).reshape(-1, 2)  # By their last cell.
                square_ids = np.ravel_multi_index(tuple(squares.T), squares.max(0) + 1)
                max_count = max(max_count, int(np.bincount(square_ids).max()))
    return max_count


def describe_tiles(training_sets: Sequence[Annotations], tile: int) -> str:
    sizes = [image.size for annotations in training_sets for image in annotations.images]
    tile_count = sum(count_tiles_per_epoch(size, tile) for size in sizes if size)
    return (
        f"Training uses random crops of {tile}×{tile} pixels, and validation uses tiles of that size. "
        f"An epoch has {format_count(tile_count, 'crop')} of {format_count(len(sizes), 'image')}."
    )


def _compute_resize_factors(resize: dict, image_sizes: np.ndarray) -> np.ndarray:
    """Return the factor by which `resize` changes the square root of each image's area."""
    scale = np.sort(resize["scale"])
    if keeps_aspect_ratio(resize):
        return (scale / np.sort(image_sizes, 1)).min(1)
    return np.sqrt(scale.prod() / image_sizes.prod(1))


def advise_tiles(
    config: Config, training_sets: Sequence[Annotations], classes: Sequence[str]
) -> list[str]:
    """Return a note that names --tile if resizing makes a class's objects too small to detect."""
    resize = accessors.get_test_resize(config)
    if resize is None or any(annotations.is_panoptic for annotations in training_sets):
        return []
    candidates = []  # Of downscaled classes: the median size after and before it, and the name.
    for annotations in training_sets:
        annotations = annotations.remap_classes(classes, annotations.find_unknown_classes(classes))
        image_sizes = np.array([image.size for image in annotations.images], float).reshape(-1, 2)
        sizes = np.sqrt(annotations.xywh_boxes[:, 2:].prod(1))
        resized_sizes = (
            sizes * _compute_resize_factors(resize, image_sizes)[annotations.image_indices]
        )
        for label in np.unique(annotations.labels):
            is_in_class = annotations.labels == label
            size = np.median(sizes[is_in_class])
            resized_size = np.median(resized_sizes[is_in_class])
            if size >= _MIN_DOWNSCALING * resized_size:
                candidates.append((resized_size, size, classes[label]))
    resized_size, size, name = min(candidates, default=(np.inf, np.inf, ""))
    strides = resized_size / _MIN_OBJECT_STRIDES
    # The first comparison avoids building the backbone.
    if strides >= _MAX_STRIDE or strides >= measure_finest_stride(config):
        return []
    tile = min(*resize["scale"], BASE_SIDE)
    return [
        f"Resizing shrinks objects of class {name!r} from about {size:.0f} to {resized_size:.0f} "
        f"pixels, which is small for this model. To train at full resolution, give --tile {tile}, "
        f"or recipe.tile={tile}."
    ]
