"""The state-dict keys and config.json settings that Hugging Face's RT-DETR and D-FINE share."""

from collections.abc import Mapping
from typing import Any

from ..configuration.precedence import POSITION_NUMBERING_KEY
from ..errors import InputError
from .family_spec import KeyRules, ModelSettings, StateDict, StoredFile, StoredSettings
from .key_mappings import HF_DETR_RULES

# This package's modules support no other values.
_FIXED_SETTINGS = {
    "normalize_before": False,
    "decoder_method": "default",
    "decoder_offset_scale": 0.5,
    "with_box_refine": True,
    "use_focal_loss": True,
    "layer_scale": 1,
    "layer_norm_eps": 1e-5,
    "batch_norm_eps": 1e-5,
    "hidden_act": "relu",
    "num_channels": 3,
    "downsample_in_first_stage": False,
    "stem_strides": [2, 1, 1, 2, 1],
    "stage_downsample_strides": [2, 2, 2, 2],
}


def _make_neck_rules(names: Mapping[str, str]) -> KeyRules:
    """Make rules that rename submodules of `neck`, at any depth."""
    return [(rf"^(neck\.(?:.*\.)?){old}\.", rf"\g<1>{new}.") for old, new in names.items()]


def make_hf_rules(backbone_rules: KeyRules, model_rules: KeyRules) -> KeyRules:
    """Make the rules for Hugging Face's keys. LAST is a placeholder for the last head copy's index."""
    return [
        (r"^model\.", ""),
        (r"\.n(um)?_points_scale$", None),
        (r"^backbone\.model\.", "backbone."),
        *backbone_rules,
        (r"^encoder\.(?:encoder|aifi)\.(\d+)\.layers\.", r"neck.attention.\1."),
        (r"^encoder\.", "neck."),
        (r"^encoder_input_proj\.", "neck.inputs."),
        (r"^decoder_input_proj\.", "neck.outputs."),
        (r"^(neck\.(?:in|out)puts\.\d+)\.0\.", r"\1.conv."),
        (r"^(neck\.(?:in|out)puts\.\d+)\.1\.", r"\1.norm."),
        (r"\.mlp\.layers\.0\.", ".fc1."),
        (r"\.mlp\.layers\.1\.", ".fc2."),
        (r"\.mlp\.", "."),
        (r"\.bottlenecks\.(\d+)\.conv1\.", r".blocks.\1.wide."),
        (r"\.bottlenecks\.(\d+)\.conv2\.", r".blocks.\1.narrow."),
        *model_rules,
        *_make_neck_rules(
            {
                "lateral_convs": "laterals",
                "fpn_blocks": "top_down",
                "downsample_convs": "halvings",
                "pan_blocks": "bottom_up",
                "conv1": "entry",
                "conv2": "bypass",
                "conv3": "exit",
                "self_attn": "attention.branch",
                "self_attn_layer_norm": "attention.norm",
                "fc1": "feed_forward.branch.expand",
                "fc2": "feed_forward.branch.reduce",
                "final_layer_norm": "feed_forward.norm",
            }
        ),
        (r"^decoder\.query_pos_head\.", "transformer.positions.box."),
        (r"^denoising_class_embed\.weight", "denoising.labels"),
        (r"^enc_output\.0\.", "transformer.queries.proposer.projection."),
        (r"^enc_output\.1\.", "transformer.queries.proposer.norm."),
        (r"^enc_score_head\.", "bbox_head.classifiers.LAST."),
        (r"^enc_bbox_head\.", "bbox_head.regressors.LAST."),
        (r"^weight_embedding\.weight", "transformer.queries.content"),
        *HF_DETR_RULES,
    ]


def set_position_numbering(
    file: StoredFile, state_dict: StateDict, settings: StoredSettings
) -> None:
    """Record that transformers and the official code number positions by rows and columns."""
    settings.input_settings[POSITION_NUMBERING_KEY] = True


def parse_backbone_config(
    hf_config: Mapping[str, Any], supported_type: str, defaults: ModelSettings
) -> ModelSettings:
    """Return `backbone_config`, with 0-based `out_indices`.

    Args:
        defaults: The values that older releases of transformers omit.
    """
    backbone = {"out_indices": [2, 3, 4], **defaults, **(hf_config.get("backbone_config") or {})}
    if backbone.get("model_type", supported_type) != supported_type:
        raise InputError(
            f"config.json has backbone_config.model_type={backbone['model_type']!r}, "
            f"and only {supported_type!r} is supported."
        )
    return {**backbone, "out_indices": [index - 1 for index in backbone["out_indices"]]}


def _check_fixed_settings(hf_config: Mapping[str, Any]) -> None:
    supported_values = dict(_FIXED_SETTINGS)
    if hf_config.get("eval_idx") != hf_config["decoder_layers"] - 1:
        supported_values["eval_idx"] = -1  # Both values mean the last layer.
    settings = {**(hf_config.get("backbone_config") or {}), **hf_config}
    for key, supported in supported_values.items():
        if settings.get(key, supported) != supported:
            raise InputError(
                f"config.json has {key}={settings[key]!r}, and only {supported!r} is supported."
            )


def parse_architecture(
    hf_config: Mapping[str, Any], style: str, block_width_ratio: float
) -> ModelSettings:
    """Return the settings of all modules except the backbone.

    Args:
        style: The `style` of the `HybridEncoder`.
        block_width_ratio: The width of the neck's blocks, relative to the one in `hf_config`.
    """
    _check_fixed_settings(hf_config)
    width = hf_config["encoder_hidden_dim"]
    level_count = hf_config["num_feature_levels"]
    architecture = {
        "neck": {
            "type": "HybridEncoder",
            "style": style,
            "in_channels": hf_config["encoder_in_channels"],
            "out_channels": hf_config["d_model"],
            "num_outs": level_count,
            "width": width,
            "hidden": hf_config["encoder_ffn_dim"],
            "block_width": int(hf_config["hidden_expansion"] * width * block_width_ratio),
            "depth": round(3 * hf_config.get("depth_mult", 1)),
            "heads": hf_config["encoder_attention_heads"],
            "layers": hf_config["encoder_layers"],
            "attended": hf_config["encode_proj_layers"],
            "activation": hf_config["activation_function"],
            "attention_activation": hf_config["encoder_activation_function"],
            "temperature": hf_config["positional_encoding_temperature"],
            "by_rows": True,
        },
        "transformer.width": hf_config["d_model"],
        "transformer.heads": hf_config["decoder_attention_heads"],
        "transformer.hidden": hf_config["decoder_ffn_dim"],
        "transformer.decoder_layers": hf_config["decoder_layers"],
        "transformer.activation": hf_config["decoder_activation_function"],
        "transformer.num_queries": hf_config["num_queries"],
        "transformer.attention.levels": level_count,
        "transformer.attention.points": hf_config["decoder_n_points"],
        "test_cfg.max_per_img": hf_config["num_queries"],
    }
    if hf_config.get("learn_initial_query"):
        architecture["transformer.queries"] = {"type": "MixedQueries"}
    return architecture
