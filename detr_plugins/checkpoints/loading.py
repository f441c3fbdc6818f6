"""Loading weights of any supported key layout into a module, and reporting the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from mmdet.registry import WEIGHT_INITIALIZERS
from mmengine.logging import print_log
from torch import nn

from ..backbones.depatch_pvt import DePatchPVT
from ..configuration.override_tracking import get_overrides
from ..configuration.overrides import replace_values
from ..configuration.precedence import (
    POSITION_NUMBERING_KEY,
    has_hybrid_encoder,
    select_checkpoint_settings,
)
from ..detectors.detector import SetPredictionDetector
from ..errors import InputError, format_names
from ..families.family_spec import StateDict
from .class_remapping import remap_classes
from .key_conversion import convert_backbone_keys
from .reading import Checkpoint, WeightsSource, read_checkpoint
from .weight_adaptation import (
    adapt_head_copies,
    adapt_pvt_patch_embeddings,
    adapt_query_count,
    adapt_vit_patch_grid,
    drop_incompatible_head,
)

DPT_WEIGHTS_URL = "https://github.com/CASIA-IVA-Lab/DPT/tree/main/classification"
_MAJOR_MODULE_PREFIXES = ("backbone.", "transformer.encoder.", "transformer.decoder.")
_MIN_LOADED_FRACTION = 0.5


@dataclass
class LoadReport:
    """The result of `load_weights`.

    Attributes:
        source: The file, URL or Hugging Face name that was loaded.
        loaded: The state-dict keys that were loaded.
        new: The missing keys: the module has them, and their values are unchanged.
        skipped: The unexpected keys: the file has them, and they were not used.
        adapted: One message for each change that made the weights fit the module.
    """

    source: str
    loaded: list[str]
    new: list[str]
    skipped: list[str]
    adapted: list[str]

    def __str__(self) -> str:
        messages = [f"Loaded {len(self.loaded)} tensors from {self.source}", *self.adapted]
        for status, keys in (("not loaded", self.new), ("skipped", self.skipped)):
            if keys:
                messages.append(f"{status}, {len(keys)} tensors: {_format_layer_names(keys)}")
        return "; ".join(messages) + "."


def _format_layer_names(keys: Sequence[str]) -> str:
    layer_names = (re.sub(r"\.(weight|bias|running_\w+)$", "", key) for key in keys)
    return format_names(list(dict.fromkeys(layer_names)))


def load_weights(
    module: nn.Module,
    weights: WeightsSource | Checkpoint,
    classes: Sequence[str] | None = None,
    exact: bool = False,
) -> LoadReport:
    """Load weights into a detector or a backbone, and return a `LoadReport`.

    Args:
        module: The detector or backbone, which is modified in place.
        weights: A file, directory, URL or Hugging Face name, in any supported key layout.
        classes: The module's class names. A class keeps its weights if the checkpoint has its name.
        exact: Raise `InputError` unless the result is exactly the model that was saved.
    """
    checkpoint = read_checkpoint(weights, getattr(module, "cfg", None))
    model_state = module.state_dict()
    state_dict = _convert_keys_for_module(checkpoint, module, model_state)
    adaptations = [
        adapt_pvt_patch_embeddings(state_dict, module),
        adapt_vit_patch_grid(state_dict, module),
    ]
    if isinstance(module, SetPredictionDetector):
        adaptations += [
            drop_incompatible_head(state_dict, module),
            adapt_head_copies(state_dict, model_state),
            adapt_query_count(state_dict, module),
            remap_classes(state_dict, module, classes, checkpoint),
        ]
    matching_state = {
        key: tensor
        for key, tensor in state_dict.items()
        if key in model_state and tensor.shape == model_state[key].shape
    }
    report = LoadReport(
        source=checkpoint.name,
        loaded=list(matching_state),
        new=_list_unloaded_keys(model_state, matching_state),
        skipped=_list_unloaded_keys(state_dict, matching_state),
        adapted=list(filter(None, adaptations)),
    )
    _check_loaded_fraction(state_dict, model_state, report)
    if exact:
        _check_exact_match(report)
    module.load_state_dict(matching_state, strict=False)
    if isinstance(module, SetPredictionDetector):
        _apply_position_numbering(module, checkpoint)
    print_log(str(report), "current")
    return report


def _list_unloaded_keys(state_dict: StateDict, loaded_state: StateDict) -> list[str]:
    keys = [key for key in state_dict if not key.endswith("num_batches_tracked")]
    return [key for key in keys if key not in loaded_state]


def _apply_position_numbering(detector: SetPredictionDetector, checkpoint: Checkpoint) -> None:
    """Give a `load_detector` model the checkpoint's `neck.by_rows`, unless its config overrides it."""
    by_rows = checkpoint.settings.input_settings.get(POSITION_NUMBERING_KEY)
    if by_rows is not None and detector.cfg and has_hybrid_encoder(detector.cfg.model):
        overrides = get_overrides(detector.cfg)
        settings = {POSITION_NUMBERING_KEY: bool(by_rows)}
        updates = select_checkpoint_settings(detector.cfg, overrides, settings)
        detector.cfg = replace_values(detector.cfg, updates)


def _convert_keys_for_module(
    checkpoint: Checkpoint, module: nn.Module, model_state: StateDict
) -> StateDict:
    """Return the checkpoint's tensors under the keys of `module`, a detector or a backbone."""
    state_dict = dict(checkpoint.state_dict)
    is_detector = hasattr(module, "backbone")
    if isinstance(module, SetPredictionDetector) or not is_detector:
        state_dict = dict(checkpoint.converted_state)
    elif isinstance(module.get_submodule("backbone"), DePatchPVT):
        state_dict = convert_backbone_keys(state_dict)
    backbone_state = {
        key.removeprefix("backbone."): tensor
        for key, tensor in state_dict.items()
        if key.startswith("backbone.")
    }
    if backbone_state and not is_detector:
        return backbone_state
    if is_detector and not backbone_state:
        return {
            key if key in model_state else f"backbone.{key}": tensor
            for key, tensor in state_dict.items()
        }
    return state_dict


def _check_loaded_fraction(
    state_dict: StateDict, model_state: StateDict, report: LoadReport
) -> None:
    def compute_loaded_fraction(prefix: str) -> float:
        sizes = {key: value.numel() for key, value in model_state.items() if key.startswith(prefix)}
        return sum(sizes.get(key, 0) for key in report.loaded) / max(sum(sizes.values()), 1)

    # A backbone alone is half of a detector, so each major module in the file must match as well.
    prefixes = [
        prefix
        for prefix in _MAJOR_MODULE_PREFIXES
        if any(key.startswith(prefix) for key in state_dict)
    ]
    fraction = min(map(compute_loaded_fraction, prefixes or [""]))
    if fraction < _MIN_LOADED_FRACTION or not report.loaded:
        raise InputError(
            f"{report.source} mostly does not fit this model. Is it for another architecture? "
            f"Unexpected keys: {_format_layer_names(report.skipped)}. "
            f"Missing keys: {_format_layer_names(report.new)}."
        )


def _check_exact_match(report: LoadReport) -> None:
    unmatched = [key for key in report.skipped + report.new if not key.startswith("denoising.")]
    if unmatched or report.adapted:
        raise InputError(f"These weights are not for this config, so nothing was loaded. {report}")


@WEIGHT_INITIALIZERS.register_module()
class PublishedWeights:
    """An `init_cfg` like `Pretrained` that accepts every supported key layout, and runs no code.

    Args:
        checkpoint: A file, URL or Hugging Face name. None means that the user must supply one, so
            initialization raises `InputError`.
    """

    def __init__(self, checkpoint: str | None) -> None:
        self.checkpoint = checkpoint

    def __call__(self, module: nn.Module) -> None:
        # mmengine initializes the children next, unless they are marked as initialized.
        for child in module.children():
            if hasattr(child, "init_weights") and not getattr(child, "is_init", False):
                cast(Any, child).init_weights()
                vars(child).update(is_init=True, _is_init=True)
        load_weights(module, require_backbone_weights(self.checkpoint))


def require_backbone_weights(checkpoint: str | None) -> str:
    if checkpoint is None:
        raise InputError(
            f"The backbone needs ImageNet weights. DPT's are on no hub: see {DPT_WEIGHTS_URL}, then "
            "pass --cfg-options model.backbone.init_cfg.checkpoint=FILE. PVT weights work too. "
            "To train from scratch, pass model.backbone.init_cfg=None."
        )
    return checkpoint
