"""Resolving a request into a training or test job. Each step returns a new request or config."""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from mmengine import Config, ConfigDict

from ..checkpoints.checkpoint_metadata import CheckpointMetadata
from ..checkpoints.config_inference import get_expected_settings, resolve_checkpoint_config
from ..checkpoints.loading import require_backbone_weights
from ..checkpoints.reading import Checkpoint
from ..configuration import accessors
from ..configuration.datasets import get_pipelines, get_plugin_datasets
from ..configuration.image_sizes import describe_size, replace_image_size
from ..configuration.overrides import Overrides
from ..data.run_data import (
    RunData,
    build_test_data,
    build_training_data,
    collect_pretraining_hashes,
)
from ..data.splits import resolve_classes
from ..errors import InputError, format_count
from ..structures.class_names import as_class_names
from .capacity import raise_max_detections, raise_query_count
from .dataset_overrides import get_configured_classes, read_splits, resolve_datasets
from .finetuning import apply_fine_tuning
from .request import Request
from .request_validation import validate_request
from .resuming import (
    RunStart,
    choose_run_start,
    collect_options,
    get_configured_weights,
    merge_saved_options,
    restore_saved_options,
)
from .runtime_overrides import (
    describe_total_batch_size,
    get_activation_checkpointing_changes,
    get_amp_changes,
)
from .schedules import get_length_changes, get_stopping_changes
from .short_runs import apply_short_run, describe_short_run, remove_augmentation
from .tiling import (
    advise_tiles,
    apply_test_tile,
    apply_training_tile,
    check_training_tile,
    choose_tile_input_size,
    choose_training_tile,
    describe_tiles,
    estimate_max_objects_per_tile,
)


class Job(NamedTuple):
    """Everything that a runner needs.

    Attributes:
        config: The resolved config, which can be run again.
        data: The parsed annotations, or None if the config uses another package's data sets.
        notes: Lines for the log.
        metadata: What the job's checkpoints store.
    """

    config: Config
    overrides: Overrides
    data: RunData | None
    weights: Checkpoint | None
    notes: list[str]
    resumes: bool = False
    metadata: CheckpointMetadata = CheckpointMetadata()


def _read_initial_weights(request: Request, start: RunStart) -> tuple[Request, Checkpoint | None]:
    """Return `request` with absolute paths and the settings that the weights need, and the weights."""
    source = get_configured_weights(request)
    weights = start.checkpoint
    config = deepcopy(request.config)
    config.update(load_from=source, work_dir=os.path.abspath(start.work_dir), resume=False)
    if source and os.path.exists(source):
        is_resumed_file = weights and weights.path.samefile(source)
        config.load_from = None if is_resumed_file else os.path.abspath(source)
    request = request.with_config(config)
    if source and not weights:
        weights = request.reader.read(source, config)
    if weights:
        return request.with_defaults(
            get_expected_settings(weights, config, request.overrides)
        ), weights
    if accessors.get_value(config, "model.train_cfg.freeze_detector"):
        raise InputError(
            "model.train_cfg.freeze_detector trains the mask head on a frozen detector. "
            "Set load_from to that detector's weights."
        )
    init_cfg = config.model.backbone.get("init_cfg")
    if isinstance(init_cfg, dict) and "checkpoint" in init_cfg:
        require_backbone_weights(init_cfg["checkpoint"])
    return request, None


def _inherit_image_size(request: Request, weights: Checkpoint) -> Request:
    """Return `request` with the long side that the weights' run chose, unless the user chose one."""
    weights.metadata.check_allowlist(weights.name, "preparation")
    size = accessors.get_long_edge(weights.metadata.preparation or ())
    configured_size = accessors.get_long_edge(accessors.get_preprocessing(request.config))
    if size == configured_size or accessors.has_custom_preprocessing(
        request.config, request.overrides
    ):
        return request
    return replace(request, recipe=request.recipe._replace(size=size))


def _choose_image_size(
    request: Request, weights: Checkpoint | None, inherits_size: bool
) -> Request:
    """Return `request` with the `recipe.size` that follows from its tiles, or from the weights."""
    if tile := request.recipe.tile:
        return choose_tile_input_size(request, tile, weights)
    # The size of tiled weights is that of a tile, and says nothing about whole images.
    if inherits_size and weights and not (request.recipe.size or weights.metadata.tile):
        return _inherit_image_size(request, weights)
    return request


def _get_max_object_count(data: RunData, tile: int | None) -> int:
    """Return the most objects that the model sees in one input."""
    if not tile:
        return data.get_max_object_count()
    annotation_sets = [item for split in data.splits for item in data.get_annotations(split)]
    return estimate_max_objects_per_tile(annotation_sets, tile)


def _apply_recipe(
    requested: Request, data: RunData | None, *, is_new_detector: bool, resumes: bool
) -> Request:
    recipe = requested.recipe
    training_sets = data.get_annotations("train") if data else []
    if recipe.fine_tune and training_sets:
        request = apply_fine_tuning(requested, training_sets)
    else:
        request = requested.with_defaults(get_length_changes(requested, recipe.epochs))
        if recipe.size:
            request = request.with_config(replace_image_size(request.config, recipe.size))
    request = apply_short_run(
        request, requested, training_sets, is_new_detector=is_new_detector, resumes=resumes
    )
    if request.recipe.augment is False:
        request = request.with_config(remove_augmentation(request.config))
    config = request.config
    changes = get_stopping_changes(config, recipe)
    changes |= get_amp_changes(config)
    changes |= get_activation_checkpointing_changes(config)
    if accessors.resizes_batches(config) and accessors.get_pad_size_divisor(config) > 1:
        changes["train_dataloader.collate_fn.multiple"] = accessors.get_pad_size_divisor(config)
    request = request.with_defaults(changes)
    request.config.pop("activation_checkpointing", None)
    return apply_training_tile(request, recipe.tile)


def _describe_training(config: Config, is_fine_tuning: bool, tile: int | None) -> str:
    loop = config.train_cfg
    units = {"minutes": "minute", "max_epochs": "epoch", "max_iters": "step"}
    length = next(format_count(loop[key], unit) for key, unit in units.items() if key in loop)
    lr = config.optim_wrapper.optimizer.get("lr", 0)
    batch_size = config.train_dataloader.batch_size
    verb = "Fine-tuning" if is_fine_tuning else "Training"
    summary = f"{verb} for {length}, with batch size {batch_size} and learning rate {lr:.3g}."
    if size := describe_size(config):
        summary += f" {'Tiles' if tile else 'Images'} are resized {size}, apart from augmentation."
    return summary


def _create_metadata(
    requested_config: Config, resolved: Request, resumed: Checkpoint | None, trained_on: set[str]
) -> CheckpointMetadata:
    """Return what the job's checkpoints store besides the fields that their config gives."""
    replaced_preprocessing: Sequence[dict] | None = accessors.get_preprocessing(requested_config)
    has_user_augmentation = accessors.has_custom_augmentation(requested_config)
    options = collect_options(resolved)
    if resumed and resolved.has_resolved_config:
        # A resolved config does not show which values the user chose, but the checkpoint does.
        replaced_preprocessing = resumed.metadata.replaced_preparation
        has_user_augmentation = resumed.metadata.augmentation is not None
        options = merge_saved_options(options, resumed)
    return CheckpointMetadata(
        augmentation=accessors.get_augmentation(resolved.config) if has_user_augmentation else None,
        replaced_preparation=replaced_preprocessing,
        trained_on=" ".join(sorted(trained_on)),
        tile=resolved.recipe.tile or None,
        options=options,
    )


def resolve_training_job(request: Request) -> Job:
    """Read the data and the weights, and return the job, or raise `InputError`.

    It starts no run and writes nothing to `work_dir`, so it also validates a request in advance.
    """
    start = choose_run_start(request)
    resumed = start.checkpoint
    request = restore_saved_options(request, resumed)
    request, notes = validate_request(request)
    requested_config = request.config
    # The data is read before the weights, so that missing data causes no download.
    splits = read_splits(requested_config, ["train", "val"])
    request, weights = _read_initial_weights(request, start)
    request.reader.clear()
    tile = choose_training_tile(request, weights, resumes=resumed is not None)
    if tile:
        check_training_tile(request, tile)
        request = replace(request, recipe=request.recipe._replace(tile=tile))
    trained_on = set[str]()
    if weights:
        get_hashes = weights.model_metadata.get_training_image_hashes
        trained_on = collect_pretraining_hashes(splits, get_hashes)
    data = None
    if "train" in splits:
        config = request.config
        saved_pixel_range = resumed.model_metadata.pixel_range if resumed else None
        pixel_range = config.get("pixel_range") or saved_pixel_range
        classes = get_configured_classes(config, "train")
        data = build_training_data(splits, classes, pixel_range, trained_on)
        request = request.with_config(resolve_datasets(config, data))
        max_objects = _get_max_object_count(data, tile)
        request, detection_notes = raise_max_detections(request, max_objects)
        request, query_notes = raise_query_count(request, max_objects)
        trained_on |= data.get_content_hashes("train")
        notes += data.format_notes() + detection_notes + query_notes

    is_fine_tuning = request.recipe.fine_tune and data is not None
    request = _choose_image_size(request, weights, inherits_size=is_fine_tuning and not resumed)
    request = _apply_recipe(request, data, is_new_detector=weights is None, resumes=bool(resumed))
    config = request.config
    notes += start.notes
    notes.append(_describe_training(config, is_fine_tuning, tile))
    notes += describe_short_run(request)
    if data and tile:
        notes.append(describe_tiles(data.get_annotations("train"), tile))
    elif data and request.recipe.tile is None:
        notes += advise_tiles(config, data.get_annotations("train"), data.classes)
    notes += describe_total_batch_size(config)
    metadata = _create_metadata(requested_config, request, resumed, trained_on)
    return Job(config, request.overrides, data, weights, notes, resumed is not None, metadata)


def _adapt_config_to_weights(
    request: Request, weights: Checkpoint
) -> tuple[Config, list[str] | None, str]:
    """Return the adapted config, the weights' classes, and a note on the preprocessing."""
    config, classes = resolve_checkpoint_config(weights, request.config, request.overrides)
    transforms = accessors.get_preprocessing(config)
    source = "config" if transforms == accessors.get_preprocessing(request.config) else "checkpoint"
    return config, classes, f"Images are preprocessed by the {source}'s pipeline: {transforms}."


def _adapt_tta_config_to_weights(
    request: Request, weights: Checkpoint
) -> tuple[Config, list[str] | None, str]:
    """Adapt a config for --tta, which wraps the model, and packs inside the last transform."""
    tta_config = request.config
    augmentation = get_pipelines(tta_config, "test")[0][-1]
    base_config = deepcopy(tta_config)
    base_config.model = tta_config.model.module
    for pipeline in get_pipelines(base_config, "test"):
        pipeline[-1] = ConfigDict(type="PackDetInputs")
    config, classes, note = _adapt_config_to_weights(request.with_config(base_config), weights)
    for pipeline in get_pipelines(config, "test"):
        pipeline[-1] = augmentation
    config.model = {**tta_config.model, "module": config.model}
    return config, classes, f"{note} Test-time augmentation: {augmentation}."


def _read_test_data(request: Request, weights: Checkpoint, classes: list[str] | None) -> RunData:
    config = request.config
    requested_classes = config.get("classes") if request.overrides.contains("classes") else None
    if classes and requested_classes and set(as_class_names(requested_classes)) != set(classes):
        raise InputError(
            f"classes={requested_classes} cannot change the classes of the weights, {classes}."
        )
    test_splits = read_splits(config, ["test"])["test"]
    annotations = [split.annotations for split in test_splits]
    return build_test_data(
        test_splits,
        classes or resolve_classes(annotations, get_configured_classes(config, "test")),
        weights.metadata.dataset.ignored_classes,
        set().union(*map(weights.model_metadata.get_training_image_hashes, annotations)),
        config.get("pixel_range") or weights.model_metadata.pixel_range,
        scored=not any(
            metric.get("format_only") for metric in accessors.get_metric_configs(config, "test")
        ),
    )


def resolve_test_job(request: Request) -> Job:
    """Read the weights and the data, and return the job, or raise `InputError`."""
    if not request.config.get("load_from"):
        raise InputError("Testing needs a checkpoint, and load_from is not set.")
    request, notes = validate_request(request)
    weights = request.reader.read(request.config.load_from, request.config)
    request.reader.clear()
    uses_tta = "module" in request.config.model
    adapt_config = _adapt_tta_config_to_weights if uses_tta else _adapt_config_to_weights
    config, classes, preprocessing_note = adapt_config(request, weights)
    config.resume = False
    tile = weights.metadata.tile if request.recipe.tile is None else request.recipe.tile
    config = apply_test_tile(config, tile)
    if tile:
        notes.append(f"Images are split into tiles of {tile}×{tile} pixels.")
    if not get_plugin_datasets(config, "test"):
        return Job(config, request.overrides, None, weights, [*notes, preprocessing_note])

    data = _read_test_data(request.with_config(config), weights, classes)
    request = request.with_config(resolve_datasets(config, data))
    notes += data.format_notes()
    is_strict = any(
        dataset.get("strict") for dataset in get_plugin_datasets(request.config, "test")
    )
    if not (is_strict or uses_tta):
        request, detection_notes = raise_max_detections(request, _get_max_object_count(data, tile))
        notes += detection_notes
    return Job(request.config, request.overrides, data, weights, [*notes, preprocessing_note])
