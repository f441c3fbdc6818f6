"""The allowlist for configs stored in a file: only safe component types, and bounded numbers."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..errors import InputError
from .input_size import MAX_SIZE

# mmengine imports and calls any dotted name given as a `type`, and mmcv evaluates some. So a file
# may name this package's components, and these.
_MMDET_TYPES = frozenset(
    """
    DetDataPreprocessor ResNet ResNeXt SwinTransformer PyramidVisionTransformer
    PyramidVisionTransformerV2 ChannelMapper FPN BN SyncBN GN LN ReLU GELU
    FocalLossCost ClassificationCost BBoxL1Cost IoUCost
    RetinaNet RetinaHead MaskRCNN FasterRCNN RPNHead StandardRoIHead SingleRoIExtractor RoIAlign
    Shared2FCBBoxHead FCNMaskHead AnchorGenerator DeltaXYWHBBoxCoder MaxIoUAssigner RandomSampler
    PseudoSampler FocalLoss L1Loss CrossEntropyLoss nms Resize FixScaleResize Pad mmdet
    """.split()  # noqa: SIM905
)
ALLOWED_AUGMENTATIONS = frozenset(
    """
    RandomFlip RandomCrop RandomChoice RandomApply RandomResize RandomChoiceResize RandomAffine
    MinIoURandomCrop Expand PhotoMetricDistortion YOLOXHSVRandomAug FilterAnnotations
    """.split()  # noqa: SIM905
)
# Exported files name these, and are opened without torch, so without the registries.
_PLUGIN_RESIZE_TYPES = ("ShortSideResize", "FitInside")
_TYPE_KEYS = ("type", "resize_type", "_scope_")
_STRING_OPTIONS = ("data_root", "classes", "precision", "load_from", "logger")
MAX_NUMBER = 100_000
_MAX_VALUES = dict.fromkeys(("scale", "scales", "size"), MAX_SIZE) | {"scale_factor": 16}


def _iterate_leaves(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yield each scalar in `value` with its nearest key. A value under a type key is yielded whole."""
    if key in _TYPE_KEYS or not isinstance(value, (Mapping, list, tuple)):
        yield key, value
    elif isinstance(value, Mapping):
        for child_key, item in value.items():
            yield from _iterate_leaves(item, child_key)
    else:
        for item in value:
            yield from _iterate_leaves(item, key)


def _is_allowed_type(name: Any, extra_types: Collection[str]) -> bool:
    if not isinstance(name, str):
        return False
    name = name.removeprefix("mmdet.")
    if name in _MMDET_TYPES or name in _PLUGIN_RESIZE_TYPES or name in extra_types:
        return True
    from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS

    classes = [registry.module_dict.get(name) for registry in (MODELS, TASK_UTILS, TRANSFORMS)]
    return any(cls and cls.__module__.startswith("detr_plugins.") for cls in classes)


def find_violation(value: Any, extra_types: Collection[str] = ()) -> str | None:
    """Return why a file may not hold `value`, as a sentence that lacks the file's name as its subject."""
    for key, item in _iterate_leaves(value):
        if key in _TYPE_KEYS and not _is_allowed_type(item, extra_types):
            problem = f"describes a component that a file is not trusted to name ({item})"
            return f"{problem}. Give its config as well."
        limit = _MAX_VALUES.get(key, MAX_NUMBER)
        if isinstance(item, (int, float)) and item > limit:
            return f"describes a model with {key}={item}, over the limit of {limit:,}."
    return None


def check_allowlist(value: Any, source: str) -> None:
    """Raise `InputError` if `value`, from the file that `source` names, violates the allowlist."""
    if violation := find_violation(value):
        raise InputError(f"{source} {violation}")


def _is_allowed_option(key: str, value: Any) -> bool:
    """Reject most strings, which could name a type that mmengine would import and call."""
    items = value if isinstance(value, (list, tuple)) else [value]
    types = (int, float, type(None), str) if key in _STRING_OPTIONS else (int, float, type(None))
    return key != "resume" and all(isinstance(item, types) for item in items)


def select_allowed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options`, by dotted key, that a checkpoint may store for resuming."""
    return {key: value for key, value in options.items() if _is_allowed_option(key, value)}
