"""Rules that convert other projects' state-dict keys, for the modules that several papers share.

QUERIES and LABELS_THEN_CONTENT are placeholder keys, which `key_conversion.py` resolves.
"""

from collections.abc import Sequence

from .family_spec import KeyRules

_LAYER = r"(transformer\.(?:en|de)coder\.\d+)"
_ENCODER = r"(transformer\.encoder\.\d+)"
_DECODER = r"(transformer\.decoder\.\d+)"


def _make_attention_rules(cross_attention: str) -> KeyRules:
    return [
        (r"^(?:transformer\.)?(en|de)coder[._]layers\.", r"transformer.\1coder."),
        (_ENCODER + r"\.self_attn\.", r"\1.attention.branch."),
        (_DECODER + r"\.self_attn\.", r"\1.self_attention.branch."),
        (_DECODER + rf"\.{cross_attention}\.", r"\1.cross_attention.branch."),
        (r"\.branch\.attn\.", ".branch."),
        (r"\.branch\.in_proj_", ".branch.inputs."),
        (r"\.branch\.o(?:ut)?_proj\.", ".branch.output."),
    ]


def _make_feed_forward_rules(
    first_linear: str, second_linear: str, activation: str = "activation"
) -> KeyRules:
    names = {first_linear: "expand", second_linear: "reduce", activation: "activation"}
    return [
        (rf"{_LAYER}\.{old}\.", rf"\1.feed_forward.branch.{new}.") for old, new in names.items()
    ]


def _make_norm_rules(encoder_norms: Sequence[str], decoder_norms: Sequence[str]) -> KeyRules:
    """Make the rules for a layer's normalizations, whose names are given in execution order."""
    layers = [_ENCODER] * 2 + [_DECODER] * 3
    old_names = (*encoder_norms, *decoder_norms)
    new_names = ("attention", "feed_forward", "self_attention", "cross_attention", "feed_forward")
    return [
        (rf"{layer}\.{old}\.", rf"\1.{new}.norm.")
        for layer, old, new in zip(layers, old_names, new_names, strict=True)
    ]


_CONDITIONAL_PROJECTION_RULES: KeyRules = [
    (rf"\.branch\.{old}_proj\.", f".branch.inputs.{new}.")
    for old, new in {
        "qcontent": "query",
        "qpos": "query_position",
        "qpos_sine": "query_sine",
        "kcontent": "key",
        "kpos": "key_position",
        "v": "value",
    }.items()
]
_ANCHOR_POSITION_RULES: KeyRules = [
    (r"^(transformer\.)?encoder\.query_scale\.", "transformer.positions.cell_scale."),
    (r"^(transformer\.)?decoder\.query_scale\.", "transformer.positions.query_scale."),
    (r"^(transformer\.)?decoder\.ref_point_head\.", "transformer.positions.box."),
    (r"^(transformer\.)?decoder\.ref_anchor_head\.", "transformer.positions.reference_size."),
]
# Modules outside the transformer layers, for which Hugging Face uses the official keys.
_NON_LAYER_RULES: KeyRules = [
    (r"^(transformer\.)?(decoder\.)?class_embed\.(?=\d)", "bbox_head.classifiers."),
    (r"^(transformer\.)?(decoder\.)?bbox_embed\.(?=\d)", "bbox_head.regressors."),
    (r"^input_proj\.3\.", "neck.extra_convs.0."),
    (r"^input_proj\.(?=\d)", "neck.convs."),
    (r"^(neck\.\w*convs\.\d)\.0\.", r"\1.conv."),
    (r"^(neck\.\w*convs\.\d)\.1\.", r"\1.gn."),
    (r"^input_proj(ection)?\.", "neck.convs.0.conv."),
    (r"^(transformer\.)?level_embed$", "transformer.level_embedding"),
    (r"^(transformer\.)?reference_points\.", "transformer.queries.reference_points."),
    (r"^(transformer\.)?enc_output\.", "transformer.queries.proposer.projection."),
    (r"^(transformer\.)?enc_output_norm\.", "transformer.queries.proposer.norm."),
    (r"^(transformer\.)?pos_trans\.", "transformer.queries.projection."),
    (r"^(transformer\.)?pos_trans_norm\.", "transformer.queries.norm."),
    (r"^bbox_attention\.q_(linear|proj)\.", "mask_head.query."),
    (r"^bbox_attention\.k_(linear|proj)\.", "mask_head.key."),
    (r"^mask_head\.out_lay\.", "mask_head.output."),
    *((rf"^mask_head\.lay{n + 1}\.", f"mask_head.steps.{n}.0.") for n in range(5)),
    *((rf"^mask_head\.gn{n + 1}\.", f"mask_head.steps.{n}.1.") for n in range(5)),
    *((rf"^mask_head\.adapter{n + 1}\.", f"mask_head.laterals.{n}.") for n in range(3)),
]


def _make_official_rules(decoder_norms: Sequence[str]) -> KeyRules:
    return [
        (r"^detr\.", ""),
        (r"^backbone\.1\.row_embed\.weight", "transformer.positions.rows"),
        (r"^backbone\.1\.col_embed\.weight", "transformer.positions.columns"),
        (r"^backbone\.(0\.)?body\.", "backbone."),
        *_make_attention_rules("(?:multihead|cross)_attn"),
        (_DECODER + r"\.sa_", r"\1.self_attention.branch."),
        (_DECODER + r"\.ca_", r"\1.cross_attention.branch."),
        *_CONDITIONAL_PROJECTION_RULES,
        *_make_feed_forward_rules(r"(?:ffn\.)?linear1", r"(?:ffn\.)?linear2"),
        (_LAYER + r"\.ffn\.norm2\.", r"\1.feed_forward.norm."),
        *_make_norm_rules(("norm1", "norm2"), decoder_norms),
        (r"^transformer\.decoder\.norm\.", "transformer.norm."),
        *_ANCHOR_POSITION_RULES,
        *_NON_LAYER_RULES,
        (r"^class_embed\.", "bbox_head.classifiers.0."),
        (r"^(transformer\.decoder\.)?bbox_embed\.", "bbox_head.regressors.0."),
        (r"^query_embed\.weight", "QUERIES"),
        (r"^refpoint_embed\.weight", "QUERIES"),
        (r"^label_enc\.weight", "LABELS_THEN_CONTENT"),
        (r"^transformer\.position\.weight", "transformer.queries.points"),
        (r"^transformer\.pattern\.weight", "transformer.queries.patterns"),
        (r"^(transformer\.adapt_pos\dd)\.2\.", r"\1.1."),
        (r"^transformer\.adapt_pos1d\.", "transformer.positions.axis.layers."),
        (r"^transformer\.adapt_pos2d\.", "transformer.positions.point.layers."),
    ]


MMDET_RULES: KeyRules = [
    *_make_attention_rules("cross_attn"),
    *_CONDITIONAL_PROJECTION_RULES,
    *_make_feed_forward_rules(r"ffn\.layers\.0\.0", r"ffn\.layers\.1", r"ffn\.layers\.0\.1"),
    *_make_norm_rules((r"norms\.0", r"norms\.1"), (r"norms\.0", r"norms\.1", r"norms\.2")),
    (r"^decoder\.(post_)?norm\.", "transformer.norm."),
    *_ANCHOR_POSITION_RULES,
    (r"^level_embed$", "transformer.level_embedding"),
    (r"^query_embedding\.weight", "QUERIES"),
    (r"^reference_points_fc\.", "transformer.queries.reference_points."),
    (r"^memory_trans_fc\.", "transformer.queries.proposer.projection."),
    (r"^memory_trans_norm\.", "transformer.queries.proposer.norm."),
    (r"^pos_trans_fc\.", "transformer.queries.projection."),
    (r"^pos_trans_norm\.", "transformer.queries.norm."),
    (r"^dn_query_generator\.label_embedding\.weight", "denoising.labels"),
    (r"^bbox_head\.fc_cls\.", "bbox_head.classifiers.0."),
    (r"^bbox_head\.cls_branches\.", "bbox_head.classifiers."),
    (r"^bbox_head\.reg_ffn\.layers\.(0|1)(\.0)?\.", r"bbox_head.regressors.0.layers.\1."),
    (r"^bbox_head\.fc_reg\.layers\.", "bbox_head.regressors.0.layers."),
    (r"^bbox_head\.fc_reg\.", "bbox_head.regressors.0.layers.2."),
    *((rf"\.reg_branches\.(\d+)\.{2 * n}\.", rf".regressors.\1.layers.{n}.") for n in range(3)),
]

HF_DETR_RULES: KeyRules = [
    (r"^(detr\.)?(model\.)?", ""),
    (r"^backbone\.(conv_encoder\.)?model\.", "backbone."),
    (r"^(backbone\.)?position_embedding\.(\w+)_embeddings\.weight", r"transformer.positions.\2s"),
    *_make_attention_rules("encoder_attn"),
    *_make_feed_forward_rules(r"(?:mlp\.)?fc1", r"(?:mlp\.)?fc2"),
    *_make_norm_rules(
        ("self_attn_layer_norm", "final_layer_norm"),
        ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
    ),
    (r"^decoder\.layernorm\.", "transformer.norm."),
    *_NON_LAYER_RULES,
    (r"^query_position_embeddings\.weight", "QUERIES"),
    (r"^class_labels_classifier\.", "bbox_head.classifiers.0."),
    (r"^bbox_predictor\.", "bbox_head.regressors.0."),
]

# Backbone keys may have the prefix `backbone.`.
_BACKBONE_PREFIX = r"^(backbone\.|)"
HF_RESNET_STAGE_RULES: KeyRules = [
    *((rf"encoder\.stages\.{n}\.layers\.", f"layer{n + 1}.") for n in range(4)),
    *((rf"\.layer\.{n}\.convolution", f".conv{n + 1}") for n in range(3)),
    *((rf"\.layer\.{n}\.normalization", f".bn{n + 1}") for n in range(3)),
]
TIMM_RESNET_D_RULES: KeyRules = [
    (rf"{_BACKBONE_PREFIX}conv1\.", r"\1stem."),
    (rf"{_BACKBONE_PREFIX}bn1\.", r"\1stem.7."),
]
TIMM_FEATURES_RULES: KeyRules = [(rf"{_BACKBONE_PREFIX}stages_", r"\1stages.")]
HF_RESNET_RULES: KeyRules = [
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    *HF_RESNET_STAGE_RULES,
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
]
HF_DINOV2_RULES: KeyRules = [
    (r"embeddings\.mask_token$", None),
    (r"embeddings\.cls_token$", "class_token"),
    (r"embeddings\.position_embeddings$", "position"),
    (r"embeddings\.patch_embeddings\.projection\.", "patches."),
    (rf"{_BACKBONE_PREFIX}layernorm\.", r"\1norm."),
    (rf"{_BACKBONE_PREFIX}encoder\.layer\.", r"\1blocks."),
    (r"\.attention\.attention\.(q|k|v)\w+\.", r".attn.\1_proj."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
]
DPT_RULES: KeyRules = [
    (r"\.(box_coder\.anchor|value_spatial_shapes|value_level_start_index)$", None),
    *((rf"{_BACKBONE_PREFIX}pos_embed{n + 1}$", rf"\1stages.{n}.position") for n in range(4)),
    *((rf"{_BACKBONE_PREFIX}patch_embed{n + 1}\.", rf"\1stages.{n}.embedding.") for n in range(4)),
    *((rf"{_BACKBONE_PREFIX}block{n + 1}\.", rf"\1stages.{n}.blocks.") for n in range(4)),
    (r"\.embedding\.patch_embed\.", ".embedding.locator."),
    (r"(\.embedding|\.locator)\.(output_)?proj\.", r"\1.projection."),
    (r"\.embedding\.offset_predictor\.", ".embedding.geometry."),
    (r"\.embedding\.box_coder\.wh_bias", ".embedding.size_bias"),
    *(
        (rf"(\.blocks\.\d+)\.{old}\.", rf"\1.{new}.")
        for old, new in {
            "norm1": "attention_norm",
            "norm2": "feed_forward_norm",
            "attn.q": "attention.query",
            "attn.kv": "attention.key_value",
            "attn.proj": "attention.output",
            "attn.sr": "attention.reduce.projection",
            "attn.norm": "attention.reduce.norm",
            "mlp.fc1": "feed_forward.expand",
            "mlp.fc2": "feed_forward.reduce",
        }.items()
    ),
    (r"^cls_token$", "class_token"),
]

DETR_RULES = _make_official_rules(("norm1", "norm2", "norm3"))
# Deformable and Anchor DETR swap the names of their decoder's first two normalizations.
DEFORMABLE_DETR_RULES = _make_official_rules(("norm2", "norm1", "norm3"))
