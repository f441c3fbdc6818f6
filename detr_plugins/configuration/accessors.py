"""Read-only queries on the structure of a config."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mmengine import Config

from .configs import get_built_in_config
from .datasets import get_pipelines
from .overrides import Overrides

# The defaults of a config without `based_on`, which is MMDetection's or predates that key.
_DEFAULT_BASE_CONFIGS = (
    *("detr_r50", "detr_dpt_small", "mask_dino_r50", "mask_dino_r50_panoptic", "dfine_l"),
    "retinanet_dpt_tiny",
    "mmdet::detr/detr_r50_8xb2-150e_coco.py",
    "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
    "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py",
    "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "mmdet::faster_rcnn/faster-rcnn_r50_fpn_ms-3x_coco.py",
)
# The keys of `model.train_cfg` that describe one run, so that a checkpoint's model omits them.
RUN_SETTINGS = ("freeze_backbone", "query_groups")
_LOADING_AND_PACKING_TYPES = (
    "LoadImageFromFile",
    "LoadLabelledImage",
    "LoadRandomTile",
    "LoadImageFromNDArray",
    "LoadAnnotations",
    "LoadSegments",
    "PackDetInputs",
)


def get_type_name(component: Mapping[str, Any] | None) -> str:
    """Return the `type` in a component's config, without the `mmdet.` scope."""
    return str((component or {}).get("type")).removeprefix("mmdet.")


def get_value(config: Config | dict, key: str) -> Any:
    """Return the value at the dotted `key`, or None.

    In an MMDetection model, `transformer.positions` is read from `positional_encoding`.
    """
    if "positional_encoding" in config["model"]:
        key = key.replace("transformer.positions", "positional_encoding")
    value: Any = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, (Config, Mapping)) else None
    return value


def _normalize_value(value: Any) -> Any:
    """Drop the `_scope_` keys that inheritance adds, and turn tuples into lists, as options do."""
    if isinstance(value, Mapping):
        return {key: _normalize_value(item) for key, item in value.items() if key != "_scope_"}
    return list(map(_normalize_value, value)) if isinstance(value, (list, tuple)) else value


def equals_any(value: Any, candidates: Iterable[Any]) -> bool:
    """Return whether `value` is in `candidates`, ignoring scopes and sequence types."""
    return _normalize_value(value) in map(_normalize_value, candidates)


def get_default_values[Value](config: Config, getter: Callable[[Config], Value]) -> Iterable[Value]:
    """Apply `getter` to the config that `config` is based on, or else to each default base."""
    names = [config.based_on] if config.get("based_on") else _DEFAULT_BASE_CONFIGS
    return (getter(get_built_in_config(name)) for name in names)


def is_user_override(config: Config, overrides: Overrides, key: str) -> bool:
    """Return whether `key` is in `overrides`, or its value differs from the base config's."""
    defaults = get_default_values(config, lambda base_config: get_value(base_config, key))
    return overrides.contains(key) or not equals_any(get_value(config, key), defaults)


def get_transforms(config: Config, split: str) -> list[dict]:
    return [transform for pipeline in get_pipelines(config, split) for transform in pipeline]


def is_processing_transform(transform: dict) -> bool:
    """Return whether `transform` neither loads nor packs a sample."""
    return get_type_name(transform) not in _LOADING_AND_PACKING_TYPES


def _select_processing_transforms(pipeline: Sequence[dict]) -> list[dict]:
    return [dict(transform) for transform in pipeline if is_processing_transform(transform)]


def get_preprocessing(config: Config) -> list[dict]:
    """Return the transforms between loading a test image and packing it."""
    pipelines = get_pipelines(config, "test") or get_pipelines(config, "val")
    return _select_processing_transforms(pipelines[0]) if pipelines else []


def get_augmentation(config: Config) -> list[dict] | None:
    """Return the transforms between loading and packing, or None without a unique train pipeline."""
    pipelines = get_pipelines(config, "train")
    is_unique = pipelines and all(pipeline == pipelines[0] for pipeline in pipelines)
    return _select_processing_transforms(pipelines[0]) if is_unique else None


def has_custom_augmentation(config: Config) -> bool:
    return not equals_any(get_augmentation(config), get_default_values(config, get_augmentation))


def is_preprocessing_overridden(overrides: Overrides) -> bool:
    return overrides.contains("test_dataloader.dataset.pipeline", "test_pipeline")


def has_custom_preprocessing(config: Config, overrides: Overrides) -> bool:
    if is_preprocessing_overridden(overrides):
        return True
    return not equals_any(get_preprocessing(config), get_default_values(config, get_preprocessing))


def find_scale(transforms: Sequence[dict]) -> Sequence[int] | None:
    """Return the first `scale` in `transforms` that is a pair of lengths."""
    scales = [transform.get("scale") for transform in transforms]
    return next((scale for scale in scales if isinstance(scale, (list, tuple))), None)


def get_long_edge(transforms: Sequence[dict]) -> int | None:
    return max(find_scale(transforms) or (), default=None)


def get_test_resize(config: Config) -> dict | None:
    """Return the test pipeline's transform whose `scale` sets the image size."""
    return next(
        (transform for transform in get_preprocessing(config) if find_scale([transform])), None
    )


def get_pad_size_divisor(config: Config) -> int:
    return get_value(config, "model.data_preprocessor.pad_size_divisor") or 1


def uses_adam(config: Config) -> bool:
    return get_value(config, "optim_wrapper.optimizer.type") in ("Adam", "AdamW")


def resizes_batches(config: Config) -> bool:
    return get_value(config, "train_dataloader.collate_fn.type") == "resizing_collate"


def get_metric_configs(config: Config, split: str) -> list[Any]:
    evaluator = config.get(f"{split}_evaluator") or []
    metrics = evaluator.get("metrics", evaluator) if isinstance(evaluator, Mapping) else evaluator
    return [metrics] if isinstance(metrics, Mapping) else metrics


def evaluates_masks(config: Config, split: str) -> bool:
    iou_types = [metric.get("metric", ()) for metric in get_metric_configs(config, split)]
    return any("segm" in ([names] if isinstance(names, str) else names) for names in iou_types)


def uses_ema(config: Config) -> bool:
    hooks = [*config.default_hooks.values(), *(config.get("custom_hooks") or ())]
    return "EMAHook" in map(get_type_name, hooks)
