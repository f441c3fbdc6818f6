"""The checkpoints of RT-DETR and RT-DETRv2."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from .family_spec import (
    Family,
    KeyLayout,
    ModelSettings,
    StateDict,
    StoredFile,
    StoredSettings,
    count_keys,
    raise_unidentified,
)
from .key_mappings import HF_RESNET_STAGE_RULES
from .rt_detr_huggingface import (
    make_hf_rules,
    parse_architecture,
    parse_backbone_config,
    set_position_numbering,
)
from .rt_detr_official import OFFICIAL_TO_HF_RULES, update_official_settings

_HF_RULES = make_hf_rules(
    [
        *((rf"embedder\.embedder\.{n}\.convolution", f"stem.{3 * n}") for n in range(3)),
        *((rf"embedder\.embedder\.{n}\.normalization", f"stem.{3 * n + 1}") for n in range(3)),
        *HF_RESNET_STAGE_RULES,
        (r"\.shortcut\.(1\.)?convolution", ".downsample.1"),
        (r"\.shortcut\.(1\.)?normalization", ".downsample.2"),
    ],
    [],
)
_OFFICIAL_RULES = [
    *OFFICIAL_TO_HF_RULES,
    *(
        (rf"^backbone\.conv1\.conv1_{n + 1}\.", f"backbone.embedder.embedder.{n}.")
        for n in range(3)
    ),
    (r"^backbone\.res_layers\.(\d)\.blocks\.", r"backbone.encoder.stages.\1.layers."),
    *((rf"\.branch2{letter}\.", f".layer.{n}.") for n, letter in enumerate("abc")),
    (r"\.short\.(conv\.)?(conv|norm)\.", r".shortcut.\2."),
    (r"^(backbone\..*)\.conv\.", r"\1.convolution."),
    (r"^(backbone\..*)\.norm\.", r"\1.normalization."),
    *_HF_RULES,
]
# The first match is used.
_RESNET_DEPTHS_BY_KEY = {
    "backbone.layer3.22.conv3.weight": 101,
    "backbone.layer3.5.conv3.weight": 50,
    "backbone.layer3.5.conv2.weight": 34,
    "backbone.layer3.1.conv2.weight": 18,
}
_DEIM_SETTINGS = {
    "transformer.activation": "silu",
    "transformer.positions.activation": "silu",
    "transformer.positions.hidden": [256, 256],
    "bbox_head.activation": "silu",
}
_HF_RESNET_DEFAULTS = {"depths": [3, 4, 6, 3], "hidden_sizes": [256], "embedding_size": 64}
_HEAD_COUNT = 8
_LEVEL_COUNT = 3


def _parse_hf_config(hf_config: Mapping[str, Any]) -> ModelSettings:
    resnet = parse_backbone_config(hf_config, "rt_detr_resnet", _HF_RESNET_DEFAULTS)
    has_basic_blocks = resnet.get("layer_type") == "basic"
    backbone = {
        "type": "ResNetD",
        "depth": 18 if has_basic_blocks else 50,
        "blocks": resnet["depths"],
        "stem_channels": resnet["embedding_size"],
        "base_channels": resnet["hidden_sizes"][0] // (1 if has_basic_blocks else 4),
        "style": "caffe" if resnet.get("downsample_in_bottleneck") else "pytorch",
        "out_indices": resnet["out_indices"],
    }
    return {"backbone": backbone, **parse_architecture(hf_config, "rtdetr", block_width_ratio=1)}


def _truncate_decoder(state_dict: StateDict, layer_count: int, stored_layer_count: int) -> None:
    """Keep the first `layer_count` layers, and the last head copy, which scores the proposals."""
    proposal_head = {}
    for key in list(state_dict):
        match = re.fullmatch(r"(transformer\.decoder|bbox_head\.\w+)\.(\d+)\.(.*)", key)
        if match is None:
            continue
        prefix, index, suffix = match.groups()
        if int(index) >= layer_count:
            tensor = state_dict.pop(key)
            if int(index) == stored_layer_count:
                proposal_head[f"{prefix}.{layer_count}.{suffix}"] = tensor
    state_dict |= proposal_head


def _update_settings(file: StoredFile, state_dict: StateDict, settings: StoredSettings) -> None:
    """Infer from an official file's tensors how its variant differs from the built-in config."""
    update_official_settings(file, state_dict, settings)
    depth = next((depth for key, depth in _RESNET_DEPTHS_BY_KEY.items() if key in state_dict), None)
    if depth is None:
        raise InputError("The backbone is not ResNet-18, -34, -50 or -101, which RT-DETRv2 uses.")
    layer_count = count_keys(state_dict, r"bbox_head\.classifiers\.\d+\.bias") - 1
    if depth == 50 and "neck.top_down.0.exit.conv.weight" in state_dict and layer_count == 6:
        _truncate_decoder(state_dict, 3, layer_count)  # R50-m predicts from its third layer.
        layer_count = 3
    attention_bias = state_dict[
        "transformer.decoder.0.cross_attention.branch.attention_weights.bias"
    ]
    is_deim = "transformer.positions.box.layers.2.bias" in state_dict
    settings.config_name = f"rtdetr_v2_r{depth}"
    settings.architecture = {
        "neck.block_width": len(state_dict["neck.top_down.0.entry.conv.weight"]),
        "transformer.decoder_layers": layer_count,
        "transformer.attention.points": len(attention_bias) // (_HEAD_COUNT * _LEVEL_COUNT),
        **(_DEIM_SETTINGS if is_deim else {}),
    }


FAMILY = Family(
    example_config="rtdetr_v2_r50",
    signature_keys=["neck.inputs.0.conv.weight"],
    identify_config=raise_unidentified,  # Hugging Face's weights need their config.json.
    layouts=[
        KeyLayout(r"^decoder\.dec_score_head\.", _OFFICIAL_RULES, update_settings=_update_settings),
        KeyLayout(
            r"^(model\.)?encoder_input_proj\.", _HF_RULES, update_settings=set_position_numbering
        ),
    ],
    hf_config_parsers={"rt_detr": _parse_hf_config, "rt_detr_v2": _parse_hf_config},
    positions_type="RawBoxPositions",
)
