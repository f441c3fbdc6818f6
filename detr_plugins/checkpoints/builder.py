"""Building a detector for inference from a config, a checkpoint, or both."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope

from ..configuration.accessors import get_preprocessing
from ..configuration.configs import (
    ConfigSource,
    get_num_classes,
    load_config,
    strip_weight_initialization,
)
from ..configuration.override_tracking import attach_overrides, detach_overrides
from ..configuration.overrides import Overrides
from ..errors import InputError, summarize_error
from ..heads.coco_categories import COCO_CLASS_NAMES
from ..ops.devices import choose_device
from .config_inference import resolve_checkpoint_config
from .loading import load_weights
from .metadata import ModelMetadata
from .reading import Checkpoint, WeightsSource, read_checkpoint
from .size_limit import limit_model_size


def load_detector(
    config: ConfigSource | None = None,
    weights: WeightsSource | Checkpoint | None = None,
    device: str | torch.device | None = None,
) -> Any:
    """Return a detector in evaluation mode, with its `cfg` and its class names in `dataset_meta`.

    Args:
        config: A path, or the name of a built-in config. It is required only if `weights` does not
            identify the model.
        weights: A file, URL or Hugging Face name, in any supported key layout, or 'coco' for the
            config's published weights. It sets the classes. With None, the model is untrained.
        device: The device of the detector. The default is a GPU if one is available.
    """
    init_default_scope("mmdet")
    device = choose_device(device)
    user_config = None if config is None else load_config(config)
    if weights is None:
        if user_config is None:
            raise InputError("weights and config are both None. Give weights, a config, or both.")
        user_config.model = strip_weight_initialization(user_config.model)
        return _build_detector(user_config, None).to(device)

    checkpoint = read_checkpoint(weights, user_config)
    if user_config is None:
        resolved_config, class_names = resolve_checkpoint_config(checkpoint, None, Overrides())
        detector = _build_untrusted_detector(resolved_config, class_names, checkpoint)
    else:
        user_config, overrides = detach_overrides(user_config)
        resolved_config, class_names = resolve_checkpoint_config(checkpoint, user_config, overrides)
        # `detector.cfg` returns to the caller, who may load other weights.
        attach_overrides(resolved_config, overrides)
        detector = _build_detector(resolved_config, class_names)
    load_weights(detector, checkpoint, class_names, exact=True)
    detector.model_metadata = checkpoint.model_metadata
    detector.dataset_meta["pixel_range"] = detector.model_metadata.pixel_range
    return detector.to(device)


def _build_detector(config: Config, class_names: Sequence[str] | None) -> Any:
    # MMDetection's models modify the config that they receive.
    detector: Any = revert_sync_batchnorm(MODELS.build(deepcopy(config.model)))
    num_classes = get_num_classes(config.model)
    numbered_names = [f"class_{label}" for label in range(num_classes)]
    class_names = class_names or COCO_CLASS_NAMES.get(num_classes) or numbered_names
    detector.cfg = config
    detector.dataset_meta = {"classes": tuple(class_names)}
    return detector.eval()


def _build_untrusted_detector(
    config: Config, class_names: Sequence[str] | None, checkpoint: Checkpoint
) -> Any:
    """Build a `config` that came from `checkpoint`, and so can be invalid in any way."""
    try:
        with limit_model_size(checkpoint.state_dict, checkpoint.name):
            return _build_detector(config, class_names)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The model that {checkpoint.name} describes cannot be built "
            f"({summarize_error(error)})."
        ) from error


def get_model_metadata(detector: Any) -> ModelMetadata:
    """Return the metadata of the detector's checkpoint, with its current classes and settings."""
    is_panoptic = (detector.cfg.model.get("test_cfg") or {}).get("panoptic")
    return replace(
        getattr(detector, "model_metadata", ModelMetadata()),
        classes=list(detector.dataset_meta["classes"]),
        preparation=get_preprocessing(detector.cfg),
        pad_to_multiple=getattr(detector.data_preprocessor, "pad_size_divisor", 1),
        pixel_range=detector.dataset_meta.get("pixel_range"),
        things=list(detector.test_cfg["things"]) if is_panoptic else None,
        weighs_by_masks=getattr(getattr(detector, "bbox_head", None), "weighs_by_masks", False),
    )
