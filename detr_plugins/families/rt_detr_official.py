"""The official checkpoints of RT-DETRv2, D-FINE and DEIM, which store no config."""

from torch import Tensor

from ..errors import InputError
from .family_spec import KeyRules, StateDict, StoredFile, StoredSettings, count_keys
from .rt_detr_huggingface import set_position_numbering

_ENCODER_LAYER = r"^(encoder\.encoder\..*)"
_DECODER_LAYER = r"^(decoder\.layers\.\d+)"
OFFICIAL_TO_HF_RULES: KeyRules = [
    (r"^decoder\.(anchors|valid_mask|decoder\.up|decoder\.reg_scale)$", None),
    (r"^(en|de)coder\.input_proj\.", r"\1coder_input_proj."),
    (r"^decoder\.enc_output\.proj\.", "enc_output.0."),
    (r"^decoder\.enc_output\.norm\.", "enc_output.1."),
    (r"^decoder\.(enc_score_head|enc_bbox_head|denoising_class_embed)\.", r"\1."),
    (r"^decoder\.dec_score_head\.", "decoder.class_embed."),
    (r"^decoder\.dec_bbox_head\.", "decoder.bbox_embed."),
    (r"^decoder\.decoder\.", "decoder."),
    (r"\.linear(\d)\.", r".fc\1."),
    (r"\.cross_attn\.", ".encoder_attn."),
    (_ENCODER_LAYER + r"\.norm1\.", r"\1.self_attn_layer_norm."),
    (_ENCODER_LAYER + r"\.norm2\.", r"\1.final_layer_norm."),
    (_DECODER_LAYER + r"\.norm1\.", r"\1.self_attn_layer_norm."),
    (_DECODER_LAYER + r"\.norm2\.", r"\1.encoder_attn_layer_norm."),
    (_DECODER_LAYER + r"\.norm3\.", r"\1.final_layer_norm."),
]


def _infer_grid_length(centers: Tensor) -> int:
    """Return a feature map's length along one axis, from its anchors' normalized centers."""
    return round(1 / float(centers.unique().diff().min()))


def update_official_settings(
    file: StoredFile, state_dict: StateDict, settings: StoredSettings
) -> None:
    """Set the position numbering, and infer the evaluation size from the cached anchors."""
    set_position_numbering(file, state_dict, settings)
    if "_dsp_" in file.name:
        raise InputError(
            "'_dsp_' in the file name means discrete sampling, which is not supported."
        )
    if (anchor_logits := file.state_dict.get("decoder.anchors")) is not None:
        anchors = anchor_logits[0].double().sigmoid()
        # The anchor width is 0.05 on the finest level, and 0.1 on the next.
        finest_anchors = anchors[anchors[:, 2] < 0.075]
        level_count = count_keys(state_dict, r"neck\.inputs\.\d\.conv\.weight")
        finest_stride = 2 ** (6 - level_count)
        scale = tuple(
            finest_stride * _infer_grid_length(finest_anchors[:, axis]) for axis in (0, 1)
        )
        resize = {"type": "Resize", "scale": scale, "keep_ratio": False, "backend": "pillow"}
        settings.preprocessing = [resize]
