"""The checkpoints of D-FINE and DEIM."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from .family_spec import (
    Family,
    KeyLayout,
    ModelSettings,
    StateDict,
    StoredSettings,
    raise_unidentified,
)
from .rt_detr_huggingface import (
    make_hf_rules,
    parse_architecture,
    parse_backbone_config,
    set_position_numbering,
)
from .rt_detr_official import OFFICIAL_TO_HF_RULES, update_official_settings

_HF_RULES = make_hf_rules(
    [
        (r"^backbone\.embedder\.", "backbone.stem."),
        (r"^backbone\.encoder\.", "backbone."),
        (r"\.convolution\.", ".conv."),
        (r"\.normalization\.", ".bn."),
    ],
    [
        (r"^(neck\.downsample_convs\.\d+)\.conv1\.", r"\1.0."),
        (r"^(neck\.downsample_convs\.\d+)\.conv2\.", r"\1.1."),
        *(
            (rf"^(neck\.\w+_blocks\.\d+)\.{old}\.", rf"\1.{new}.")
            for old, new in {
                "csp_rep1": "steps.0.0",
                "conv2": "steps.0.1",
                "csp_rep2": "steps.1.0",
                "conv3": "steps.1.1",
                "conv4": "exit",
            }.items()
        ),
        (r"\.gateway\.", ".cross_attention."),
        (r"^(decoder\.)?bbox_embed\.", "bbox_head.edges."),
        (r"^decoder\.pre_bbox_head\.", "bbox_head.regressors.0."),
        (r"^decoder\.lqe_layers\.(\d+)\.reg_conf\.", r"bbox_head.qualities.\1."),
        (r"^decoder\.reg_scale$", "bbox_head.reach"),
        (r"^decoder\.up$", "bbox_head.half_limit"),
    ],
)
_OFFICIAL_RULES = [
    *OFFICIAL_TO_HF_RULES,
    *(
        (rf"^(encoder\.\w+_blocks\.\d+)\.{old}\.", rf"\1.{new}.")
        for old, new in {
            "cv1": "conv1",
            r"cv2\.0": "csp_rep1",
            r"cv2\.1": "conv2",
            r"cv3\.0": "csp_rep2",
            r"cv3\.1": "conv3",
            "cv4": "conv4",
        }.items()
    ),
    (r"^(encoder\.downsample_convs\.\d+)\.0\.cv", r"\1.conv"),
    *_HF_RULES,
]
_SIZES_BY_STEM_CHANNELS = {16: "s", 32: "m", 48: "l", 64: "x"}
_HF_STAGE_DEFAULTS = {  # In the order of the values in each of `HGNetV2`'s `stages`.
    "stage_in_channels": [48, 128, 512, 1024],
    "stage_mid_channels": [48, 96, 192, 384],
    "stage_out_channels": [128, 512, 1024, 2048],
    "stage_num_blocks": [1, 1, 3, 1],
    "stage_downsample": [False, True, True, True],
    "stage_light_block": [False, False, True, True],
    "stage_kernel_size": [3, 3, 5, 5],
    "stage_numb_of_layers": [6, 6, 6, 6],
}


def _parse_hf_config(hf_config: Mapping[str, Any]) -> ModelSettings:
    defaults = {"stem_channels": [3, 32, 48], **_HF_STAGE_DEFAULTS}
    backbone = parse_backbone_config(hf_config, "hgnet_v2", defaults)
    return {
        "backbone": {
            "type": "HGNetV2",
            "stem": backbone["stem_channels"][1:],
            "stages": list(zip(*(backbone[key] for key in _HF_STAGE_DEFAULTS), strict=True)),
            "affine": backbone.get("use_learnable_affine_block", False),
            "out_indices": backbone["out_indices"],
        },
        **parse_architecture(hf_config, "dfine", block_width_ratio=0.5),
        "bbox_head.bins": hf_config["max_num_bins"] + 1,
        "bbox_head.quality_ranks": hf_config["top_prob_values"],
        "bbox_head.quality_widths": [hf_config["lqe_hidden_dim"]] * (hf_config["lqe_layers"] - 1),
    }


def _identify_config(state_dict: StateDict, settings: StoredSettings) -> str:
    """Raise `InputError`: DEIM's weights have D-FINE's keys and shapes, and give wrong results in it."""
    stem_channels = len(state_dict.get("backbone.stem.stem4.conv.weight", ()))
    size = _SIZES_BY_STEM_CHANNELS.get(stem_channels)
    if size is None:
        return raise_unidentified(state_dict, settings)
    if "neck.inputs.2.conv.weight" not in state_dict:
        size = "n"
    raise InputError(
        f"The model could be dfine_{size} or deim_dfine_{size}, whose weights have the same shapes. "
        "Give its config as well."
    )


FAMILY = Family(
    example_config="dfine_l",
    signature_keys=["bbox_head.reach"],
    identify_config=_identify_config,
    layouts=[
        KeyLayout(
            r"^decoder\.decoder\.lqe_layers\.",
            _OFFICIAL_RULES,
            update_settings=update_official_settings,
        ),
        KeyLayout(
            r"^(model\.)?decoder\.pre_bbox_head\.layers\.0\.",
            _HF_RULES,
            update_settings=set_position_numbering,
        ),
    ],
    hf_config_parsers={"d_fine": _parse_hf_config},
    positions_type="RawBoxPositions",
)
