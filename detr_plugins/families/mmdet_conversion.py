"""Converting MMDetection's DETR-family configs to `SetPredictionDetector`."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config

from ..configuration.configs import load_config
from ..configuration.mmdet_configs import adapt_to_detection_job
from ..configuration.overrides import flatten_keys
from ..errors import InputError
from . import FAMILIES
from .family_spec import MMDetModel, ModelSettings

_COPIED_SECTIONS = ("backbone", "neck", "data_preprocessor", "test_cfg")
_ENCODER_AND_DECODER = ("encoder", "decoder")
_ATTENTION_KEYS = (
    "encoder.layer_cfg.self_attn_cfg",
    "decoder.layer_cfg.self_attn_cfg",
    "decoder.layer_cfg.cross_attn_cfg",
)
# MMDetection's defaults that some configs state explicitly, and that this package's models share.
_SHARED_DEFAULTS = {
    "with_box_refine": False,
    "as_two_stage": False,
    "dn_cfg.group_cfg.dynamic": True,
}
_IGNORED_SUFFIXES = ("_scope_", "inplace", "im2col_step")  # These do not affect the results.
# For each of this package's keys, the MMDetection keys that it replaces. Their values must be equal.
_MMDET_KEYS = {
    "transformer.num_queries": ["num_queries"],
    "transformer.encoder_layers": ["encoder.num_layers"],
    "transformer.decoder_layers": ["decoder.num_layers"],
    "transformer.width": [
        *(f"{module}.embed_dims" for module in (*_ATTENTION_KEYS, "bbox_head")),
        *(f"{module}.layer_cfg.ffn_cfg.embed_dims" for module in _ENCODER_AND_DECODER),
    ],
    "transformer.heads": [f"{module}.num_heads" for module in _ATTENTION_KEYS],
    "transformer.hidden": [
        f"{module}.layer_cfg.ffn_cfg.feedforward_channels" for module in _ENCODER_AND_DECODER
    ],
    "transformer.dropout": [
        *(f"{module}.layer_cfg.ffn_cfg.ffn_drop" for module in _ENCODER_AND_DECODER),
        *(f"{module}.dropout" for module in _ATTENTION_KEYS),
    ],
    "transformer.levels": [
        "num_feature_levels",
        *(f"{module}.num_levels" for module in _ATTENTION_KEYS),
    ],
    "transformer.points": [f"{module}.num_points" for module in _ATTENTION_KEYS],
    "transformer.positions.temperature": ["positional_encoding.temperature"],
    "transformer.positions.offset": ["positional_encoding.offset"],
    "bbox_head.num_classes": ["bbox_head.num_classes"],
    "loss.class_weight": ["bbox_head.loss_cls.loss_weight"],
    "loss.alpha": ["bbox_head.loss_cls.alpha"],
    "loss.gamma": ["bbox_head.loss_cls.gamma"],
    "loss.no_object_weight": ["bbox_head.loss_cls.bg_cls_weight"],
    "loss.l1_weight": ["bbox_head.loss_bbox.loss_weight"],
    "loss.giou_weight": ["bbox_head.loss_iou.loss_weight"],
    "loss.assigner.match_costs": ["train_cfg.assigner.match_costs"],
    "denoising.box_noise": ["dn_cfg.box_noise_scale"],
    "denoising.budget": ["dn_cfg.group_cfg.num_dn_queries"],
}


def get_mmdet_families() -> dict[str, tuple[str, MMDetModel]]:
    """Return the built-in config and the MMDetection model of each family, by detector type."""
    return {
        family.mmdet_model.type: (family.example_config, family.mmdet_model)
        for family in FAMILIES
        if family.mmdet_model
    }


def _flatten_model_settings(config: Config) -> ModelSettings:
    model = config.model.to_dict()
    sections = {key: value for key, value in model.items() if key not in _COPIED_SECTIONS}
    return dict(flatten_keys(sections))


def _pop_convertible_settings(settings: ModelSettings, reference: ModelSettings) -> ModelSettings:
    """Remove what can be converted from MMDetection's `settings`, and return it under the new keys.

    Args:
        reference: The MMDetection settings that the built-in config implements. Those that a
            converted value replaces are removed.
    """
    updates = {}
    for key, mmdet_keys in _MMDET_KEYS.items():
        if present_keys := [mmdet_key for mmdet_key in mmdet_keys if mmdet_key in settings]:
            updates[key] = settings[present_keys[0]]
            for mmdet_key in present_keys:
                reference.pop(mmdet_key, None)
                if settings[mmdet_key] == updates[key]:
                    del settings[mmdet_key]
    if "dn_cfg.label_noise_scale" in settings:
        updates["denoising.label_noise"] = settings.pop("dn_cfg.label_noise_scale") / 2
    if settings.get("positional_encoding.num_feats") == updates.get("transformer.width", 256) // 2:
        del settings["positional_encoding.num_feats"]
    updates.setdefault("transformer.positions.offset", 0.0)
    return updates


def _is_dropped(key: str, value: Any, reference: Mapping[str, Any]) -> bool:
    """Return whether an unconverted setting differs from what the built-in config implements."""
    if key in reference:
        return reference[key] != value
    is_default = key in _SHARED_DEFAULTS and _SHARED_DEFAULTS[key] == value
    return not (is_default or value is None or key.endswith(_IGNORED_SUFFIXES))


def convert_mmdet_config(mmdet_config: Config) -> tuple[Config, list[str]]:
    """Return the converted config, and the model settings that could not be converted.

    The data, schedule and optimizer are unchanged.
    """
    families = get_mmdet_families()
    model_type = mmdet_config.model.type
    if model_type not in families:
        supported = ", ".join(families)
        raise InputError(f"{model_type} is not supported. Only {supported} can be converted.")
    config_name, mmdet_model = families[model_type]
    settings = _flatten_model_settings(mmdet_config)
    reference = _flatten_model_settings(load_config(f"mmdet::{mmdet_model.config_path}"))
    updates: ModelSettings = {"bbox_head.coco_rows": False}
    if mmdet_model.select_variant is not None:
        variant = mmdet_model.select_variant(settings)
        config_name = variant.config_name
        updates |= variant.updates
        for key in variant.consumed_keys:
            settings.pop(key, None)
    updates |= _pop_convertible_settings(settings, reference)
    dropped_settings = [
        f"model.{key} = {value!r}"
        for key, value in settings.items()
        if _is_dropped(key, value, reference)
    ]

    built_in_config = load_config(config_name)
    built_in_config.merge_from_dict({f"model.{key}": value for key, value in updates.items()})
    sections = {
        key: mmdet_config.model[key] for key in _COPIED_SECTIONS if key in mmdet_config.model
    }
    config = load_config(mmdet_config)
    config.model = {**built_in_config.model, **sections}
    # The bias is zero where MMDetection's neck has none, so the weights of either model load.
    config.model.neck.bias = True
    init_cfg = config.model.backbone.get("init_cfg")
    if isinstance(init_cfg, dict) and init_cfg.get("type") == "Pretrained":
        checkpoint = init_cfg["checkpoint"]
        config.model.backbone.init_cfg = {"type": "PublishedWeights", "checkpoint": checkpoint}
    return adapt_to_detection_job(config), dropped_settings
