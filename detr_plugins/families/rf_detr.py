"""The checkpoints of RF-DETR. Hugging Face's files have the official keys."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import InputError
from ..heads.spec import QUERIES_KEY_PREFIX
from .family_spec import (
    Family,
    KeyLayout,
    KeyRules,
    ModelSettings,
    StateDict,
    StoredFile,
    StoredSettings,
    count_keys,
)
from .key_mappings import DETR_RULES
from .rf_detr_classes import assign_class_logits, read_arguments
from .rf_detr_positions import to_square_position_embedding

# By patch size, position embedding's grid size, and number of decoder layers.
_BUILT_IN_CONFIGS = {
    (16, 24, 2): "rf_detr_nano",
    (16, 32, 3): "rf_detr_small",
    (16, 36, 4): "rf_detr_medium",
    (16, 44, 4): "rf_detr_large",
    (12, 26, 4): "rf_detr_seg_nano",
    (12, 32, 4): "rf_detr_seg_small",
    (12, 36, 5): "rf_detr_seg_medium",
    (12, 42, 5): "rf_detr_seg_large",
    (12, 52, 6): "rf_detr_seg_xlarge",
    (12, 64, 6): "rf_detr_seg_xxlarge",
}
# The `rfdetr` package's settings that tensor shapes do not determine, by `model_name`.
_VARIANT_DEFAULTS: dict[str | None, dict[str, Any]] = {
    **{f"RFDETR{size}": {"num_windows": 2} for size in ("Nano", "Small", "Medium", "Large")},
    **{
        f"RFDETRSeg{size}": {"num_windows": 2}
        for size in ("Preview", "Small", "Medium", "Large", "XLarge", "2XLarge")
    },
    "RFDETRSegNano": {"num_windows": 1},
    "RFDETRBase": {"num_windows": 4, "out_feature_indexes": [2, 5, 8, 11], "resolution": 560},
}
_RENAMED_SETTINGS = {
    "sa_nheads": "transformer.heads",
    "ca_nheads": "transformer.cross_attention.heads",
    "dec_n_points": "transformer.cross_attention.points",
    "num_select": "test_cfg.max_per_img",
}
_FIXED_SETTINGS = {
    "bbox_reparam": True,
    "lite_refpoint_refine": True,
    "mask_downsample_ratio": 4,
    "projector_scale": ["P4"],
}
_DINOV2_HEAD_DIM = 64
_MASK_HEAD_NAMES = {
    r"(blocks\.\d+)\.dwconv": r"\1.depthwise",
    r"(blocks\.\d+)\.pwconv1": r"\1.pointwise",
    r"(blocks\.\d+)\.norm": r"\1.norm",
    r"query_features_block\.norm_in": "query_norm",
    r"query_features_block\.layers\.0": "query_block.expand",
    r"query_features_block\.layers\.2": "query_block.reduce",
    "query_features_proj": "query_projection",
    "spatial_features_proj": "pixel_projection",
    "bias": "mask_bias",
}
# GROUP, CONTENT and BOX_DELTAS are placeholders, which `_convert_tensors` resolves.
_KEY_RULES: KeyRules = [
    (r"^model\.(_orig_mod\.)?", ""),
    (r"^_kp_active_mask$", None),
    (r"^backbone\.0\.encoder\.encoder\.", "backbone."),
    (r"^backbone\.0\.projector\.stages\.0\.1\.", "neck.norm."),
    (r"^backbone\.0\.projector\.stages\.0\.0\.", "neck."),
    *((rf"^neck\.m\.(\d+)\.cv{n + 1}\.", rf"neck.steps.\1.{n}.") for n in range(2)),
    (r"^neck\.cv1\.", "neck.entry."),
    (r"^neck\.cv2\.", "neck.exit."),
    (r"^(neck\..*)\.conv\.", r"\1.0."),
    (r"^(neck\..*)\.bn\.", r"\1.1."),
    (r"^transformer\.enc_output\.", f"{QUERIES_KEY_PREFIX}projections."),
    (r"^transformer\.enc_output_norm\.", f"{QUERIES_KEY_PREFIX}norms."),
    (r"^transformer\.decoder\.ref_point_head\.", f"{QUERIES_KEY_PREFIX}position."),
    (r"^transformer\.enc_out_class_embed\.", "bbox_head.classifiers.GROUP"),
    (r"^transformer\.enc_out_bbox_embed\.", "bbox_head.regressors.GROUP"),
    (r"^query_feat\.weight", "CONTENT"),
    (r"^refpoint_embed\.weight", "BOX_DELTAS"),
    *((rf"^segmentation_head\.{old}", f"bbox_head.{new}") for old, new in _MASK_HEAD_NAMES.items()),
    *DETR_RULES,
]


def _convert_tensors(state_dict: StateDict) -> StateDict:
    # Head copy 0 is the decoder's, and the proposal heads of the query groups follow it.
    state_dict = {
        re.sub(r"GROUP(\d+)", lambda match: str(int(match[1]) + 1), key): tensor
        for key, tensor in state_dict.items()
    }
    table = torch.cat([state_dict.pop("CONTENT"), state_dict.pop("BOX_DELTAS")], 1)
    group_count = count_keys(state_dict, rf"{QUERIES_KEY_PREFIX}norms\.\d+\.bias")
    table = table.unflatten(0, (group_count, -1)).transpose(0, 1)  # (queries, groups, channels)
    state_dict[f"{QUERIES_KEY_PREFIX}table"] = table.contiguous()
    if (key := "bbox_head.pixel_projection.weight") in state_dict:
        state_dict[key] = state_dict[key].flatten(1)
    return state_dict


def _infer_sizes(state_dict: StateDict) -> tuple[int, int, int]:
    """Return the patch size, the position embedding's grid size, and the number of decoder layers."""
    grid_size = math.isqrt(state_dict["backbone.position"].shape[1] - 1)
    layer_count = count_keys(state_dict, r"transformer\.decoder\.\d+\.feed_forward\.norm\.bias")
    return state_dict["backbone.patches.weight"].shape[-1], grid_size, layer_count


def _identify_config(state_dict: StateDict, settings: StoredSettings) -> str:
    """Match a built-in size. Any other file must store its window count, which no tensor shows."""
    name = _BUILT_IN_CONFIGS.get(_infer_sizes(state_dict), "")
    has_masks = "bbox_head.mask_bias" in state_dict
    if name and ("_seg_" in name) == has_masks:
        return name
    if "backbone.windows" not in settings.architecture:
        raise InputError("This RF-DETR matches no built-in size. Give its config as well.")
    return "rf_detr_seg_nano" if has_masks else "rf_detr_nano"


def _infer_architecture(
    state_dict: StateDict, num_windows: int, feature_indices: list[int]
) -> ModelSettings:
    """Infer the settings from the tensor shapes, and from the two values that they do not show.

    Args:
        feature_indices: The official code reads these as 1-based indices of the output blocks, and
            as 0-based indices of the blocks with global attention.
    """
    patch_size, grid_size, layer_count = _infer_sizes(state_dict)
    backbone_dim = state_dict["backbone.position"].shape[2]
    group_count = state_dict[f"{QUERIES_KEY_PREFIX}table"].shape[1]
    ffn_dim, embed_dim = state_dict["transformer.decoder.0.feed_forward.branch.expand.weight"].shape
    architecture = {
        "backbone.patch_size": patch_size,
        "backbone.grid": grid_size,
        "backbone.windows": num_windows,
        "backbone.width": backbone_dim,
        "backbone.depth": count_keys(state_dict, r"backbone\.blocks\.\d+\.norm1\.bias"),
        "backbone.global_blocks": feature_indices,
        "backbone.out_indices": [index - 1 for index in feature_indices],
        "data_preprocessor.pad_size_divisor": patch_size * num_windows,
        "neck.in_channels": [backbone_dim] * len(feature_indices),
        "neck.out_channels": embed_dim,
        "transformer.width": embed_dim,
        "transformer.hidden": ffn_dim,
        "transformer.decoder_layers": layer_count,
        "transformer.queries.groups": group_count,
        "bbox_head.groups": group_count,
    }
    if "bbox_head.mask_bias" in state_dict:
        architecture["transformer.pixel_decoder.scale"] = patch_size // 4
    return architecture


def _make_preprocessing(size: int | Sequence[int]) -> list[dict]:
    height, width = _as_height_width(size)
    return [{"type": "Resize", "scale": (width, height), "keep_ratio": False, "backend": "pillow"}]


def _update_hf_settings(
    hf_config: Mapping[str, Any], state_dict: StateDict, settings: StoredSettings
) -> None:
    backbone = hf_config["backbone_config"]
    settings.architecture = {
        **_infer_architecture(state_dict, backbone["num_windows"], backbone["out_indices"]),
        "backbone.heads": backbone["num_attention_heads"],
        "transformer.heads": hf_config["decoder_self_attention_heads"],
        "transformer.cross_attention.heads": hf_config["decoder_cross_attention_heads"],
        "transformer.cross_attention.points": hf_config["decoder_n_points"],
    }
    settings.preprocessing = settings.preprocessing or _make_preprocessing(backbone["image_size"])


def _as_height_width(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _read_model_config(content: Mapping[str, Any], state_dict: StateDict) -> dict[str, Any]:
    """Return the `rfdetr` package's model settings, as far as the file records them."""
    model_config = read_arguments(content) | dict(content.get("model_config") or {})
    if "num_windows" in model_config or content.get("model_name") not in _VARIANT_DEFAULTS:
        return model_config
    # Up to release 1.11.0, checkpoint_best_total.pth names its variant and has no `model_config`.
    patch_size, grid_size, _ = _infer_sizes(state_dict)
    defaults = {"resolution": patch_size * grid_size, **_VARIANT_DEFAULTS[content["model_name"]]}
    return defaults | model_config


def _check_model_config(model_config: Mapping[str, Any]) -> None:
    for key, supported in _FIXED_SETTINGS.items():
        if model_config.get(key, supported) != supported:
            raise InputError(
                f"The model was trained with {key}={model_config[key]!r}, "
                f"and only {supported!r} is supported."
            )


def _parse_model_config(model_config: Mapping[str, Any], state_dict: StateDict) -> ModelSettings:
    feature_indices = list(model_config.get("out_feature_indexes", [3, 6, 9, 12]))
    architecture = _infer_architecture(state_dict, model_config["num_windows"], feature_indices)
    if "encoder" in model_config:
        architecture["backbone.heads"] = architecture["backbone.width"] // _DINOV2_HEAD_DIM
    for key in model_config.keys() & _RENAMED_SETTINGS.keys():
        architecture[_RENAMED_SETTINGS[key]] = model_config[key]
    return architecture


def _update_official_settings(
    content: Mapping[str, Any], state_dict: StateDict, settings: StoredSettings
) -> None:
    model_config = _read_model_config(content, state_dict)
    _check_model_config(model_config)
    height, width = _as_height_width(model_config.get("positional_encoding_size") or 0)
    if height != width:
        embedding = state_dict["backbone.position"]
        state_dict["backbone.position"] = to_square_position_embedding(embedding, height, width)
    if "num_windows" in model_config:
        settings.architecture = _parse_model_config(model_config, state_dict)
    if "resolution" in model_config:
        settings.preprocessing = _make_preprocessing(model_config["resolution"])
    assign_class_logits(content, state_dict, settings)


def _update_settings(file: StoredFile, state_dict: StateDict, settings: StoredSettings) -> None:
    if "backbone_config" in file.content:
        _update_hf_settings(file.content, state_dict, settings)
    else:
        _update_official_settings(file.content, state_dict, settings)


FAMILY = Family(
    example_config="rf_detr_nano",
    signature_keys=[f"{QUERIES_KEY_PREFIX}table"],
    identify_config=_identify_config,
    layouts=[
        KeyLayout(
            r"^(model\.(_orig_mod\.)?)?backbone\.0\.projector\.",
            _KEY_RULES,
            _convert_tensors,
            _update_settings,
        )
    ],
    positions_type="NoCellPositions",
)
