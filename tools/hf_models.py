"""transformers' RT-DETRv2 and D-FINE at the published sizes."""

from typing import Any

import transformers

_HGNET_B0 = {
    "stem_channels": [3, 16, 16],
    "stage_in_channels": [16, 64, 256, 512],
    "stage_mid_channels": [16, 32, 64, 128],
    "stage_out_channels": [64, 256, 512, 1024],
    "hidden_sizes": [64, 256, 512, 1024],
    "stage_num_blocks": [1, 1, 2, 1],
    "stage_numb_of_layers": [3, 3, 3, 3],
    "use_learnable_affine_block": True,
}
_RESNET_18 = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
SIZES: dict[str, tuple[dict, dict]] = {  # The backbone's and the model's settings, by config name.
    "rtdetr_v2_r18": (
        _RESNET_18,
        {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3},
    ),
    "rtdetr_v2_r50": ({}, {}),
    "dfine_n": (
        {**_HGNET_B0, "out_indices": [3, 4]},
        {
            "encoder_in_channels": [512, 1024],
            "feat_strides": [16, 32],
            "encode_proj_layers": [1],
            "encoder_hidden_dim": 128,
            "encoder_ffn_dim": 512,
            "hidden_expansion": 0.34,
            "depth_mult": 0.5,
            "d_model": 128,
            "decoder_in_channels": [128, 128],
            "decoder_ffn_dim": 512,
            "decoder_layers": 3,
            "num_feature_levels": 2,
            "decoder_n_points": [6, 6],
        },
    ),
    "dfine_s": (
        _HGNET_B0,
        {
            "encoder_in_channels": [256, 512, 1024],
            "hidden_expansion": 0.5,
            "depth_mult": 0.34,
            "decoder_layers": 3,
            "decoder_n_points": [3, 6, 3],
        },
    ),
}


def build_hf_model(name: str, backbone_overrides: dict | None = None, **overrides: Any) -> Any:
    backbone, model_settings = SIZES[name]
    backbone = {"out_indices": [2, 3, 4], **backbone, **(backbone_overrides or {})}
    model_settings = {
        "num_labels": 80,
        "freeze_backbone_batch_norms": name.endswith("r50"),
        **model_settings,
        **overrides,
    }
    library: Any = transformers
    if name.startswith("dfine"):
        config = library.DFineConfig(
            backbone_config=library.HGNetV2Config(**backbone), **model_settings
        )
        return library.DFineForObjectDetection(config)
    config = library.RTDetrV2Config(
        backbone_config=library.RTDetrResNetConfig(**backbone), **model_settings
    )
    return library.RTDetrV2ForObjectDetection(config)
