"""transformers' RT-DETRv2 and D-FINE, saved with the state-dict keys of the official code."""

import re
from functools import partial

import pytest
import torch
from mmdet.apis import init_detector
from torch import nn

from detr_plugins import load_detector
from detr_plugins.checkpoints.builder import get_model_metadata
from detr_plugins.errors import InputError
from detr_plugins.layers.basic import MLP
from tools.toys import make_tiny_config

from ..support.hf_models import assert_same_outputs, make_random_images, save_random_hf_model
from ..support.runs import save_untrained_checkpoint

SHARED_RULES = [
    (r"^model\.", ""),
    (r"^(class|bbox)_embed\..*", ""),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.(?:fc1|layers\.0)\.", ".linear1."),
    (r"\.mlp\.(?:fc2|layers\.1)\.", ".linear2."),
    (r"^encoder\.aifi\.", "encoder.encoder."),
    (r"^(encoder\..*)final_layer_norm", r"\1norm2"),
    ("self_attn_layer_norm", "norm1"),
    ("encoder_attn_layer_norm", "norm2"),
    ("final_layer_norm", "norm3"),
    (r"\.encoder_attn\.", ".cross_attn."),
    (r"^decoder\.(layers|lqe_layers)\.", r"decoder.decoder.\1."),
    (r"^(en|de)coder_input_proj\.(\d)\.0\.", r"\1coder.input_proj.\2.conv."),
    (r"^(en|de)coder_input_proj\.(\d)\.1\.", r"\1coder.input_proj.\2.norm."),
    (r"^enc_output\.0", "enc_output.proj"),
    (r"^enc_output\.1", "enc_output.norm"),
    (r"^(enc_|denoising_)", r"decoder.\1"),
    (r"^decoder\.class_embed", "decoder.dec_score_head"),
    (r"^decoder\.bbox_embed", "decoder.dec_bbox_head"),
    (r"^backbone\.model\.", "backbone."),
    (r"\.convolution\.", ".conv."),
]
RT_DETR_RULES = [
    (r"\.normalization\.", ".norm."),
    (r"embedder\.embedder\.(\d)", lambda match: f"conv1.conv1_{int(match[1]) + 1}"),
    (r"encoder\.stages\.(\d)\.layers", r"res_layers.\1.blocks"),
    (r"\.layer\.(\d)", lambda match: f".branch2{'abc'[int(match[1])]}"),
    (r"\.shortcut\.1\.", ".short.conv."),
    (r"\.shortcut\.", ".short."),
]
ELAN_NAMES = {
    "conv1": "cv1",
    "csp_rep1": "cv2.0",
    "conv2": "cv2.1",
    "csp_rep2": "cv3.0",
    "conv3": "cv3.1",
}
D_FINE_RULES = [
    (r"\.normalization\.", ".bn."),
    (r"^backbone\.embedder", "backbone.stem"),
    (r"^backbone\.encoder", "backbone"),
    (r"((?:fpn|pan)_blocks\.\d\.)(\w+)", lambda match: match[1] + ELAN_NAMES.get(match[2], "cv4")),
    (r"(downsample_convs\.\d)\.conv(\d)", r"\1.0.cv\2"),
]


def make_anchor_logits(height, width):
    """Return the anchors of a feature map and of one of half its size. Border anchors are infinite."""
    levels = []
    for level in range(2):
        y, x = ((torch.arange(n >> level) + 0.5) / (n >> level) for n in (height, width))
        centers = torch.cartesian_prod(y, x).flip(1)
        levels.append(torch.cat([centers, torch.full_like(centers, 0.05 * 2**level)], 1))
    boxes = torch.cat(levels)
    is_valid = ((boxes > 0.01) & (boxes < 0.99)).all(1, keepdim=True)
    return torch.where(is_valid, boxes.logit(), torch.inf)[None]


def to_official_state_dict(hf_model, rules, feature_map_size=(80, 80)):
    state_dict = {
        "decoder.anchors": make_anchor_logits(*feature_map_size),
        "decoder.valid_mask": torch.ones(1).bool(),
    }
    for key, tensor in hf_model.state_dict().items():
        for pattern, replacement in (*SHARED_RULES, *rules):
            key = re.sub(pattern, replacement, key)
        if key:
            state_dict[key] = tensor.float()
    for key in [key for key in state_dict if ".q_proj." in key]:
        projections = [state_dict.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        state_dict[key.replace("q_proj.", "in_proj_")] = torch.cat(projections)
    for key in state_dict.keys() & {"decoder.up", "decoder.reg_scale"}:
        state_dict[key.replace("decoder", "decoder.decoder")] = state_dict[key]
    return state_dict


@pytest.mark.slow
def test_rt_detr_loads_ema_weights_and_input_size_without_a_config(tmp_path):
    hf_model = save_random_hf_model(tmp_path / "hub", "rtdetr_v2_r18", decoder_n_points=2)
    ema_state = to_official_state_dict(hf_model, RT_DETR_RULES, (60, 100))
    zero_state = {key: torch.zeros_like(tensor) for key, tensor in ema_state.items()}
    path = tmp_path / "last.pth"
    torch.save({"model": zero_state, "ema": {"module": ema_state}}, path)
    detector = load_detector(weights=path)
    assert_same_outputs(detector, hf_model, make_random_images(128, 192))
    assert get_model_metadata(detector).preparation[0]["scale"] == (800, 480)
    with pytest.raises(InputError, match="discrete sampling"):
        load_detector(weights=path.rename(tmp_path / "rtdetrv2_r18vd_dsp_3x_coco.pth"))


@pytest.mark.slow
def test_r50_m_predicts_from_its_third_decoder_layer(tmp_path):
    hf_model = save_random_hf_model(tmp_path / "hub", "rtdetr_v2_r50", hidden_expansion=0.5)
    torch.save({"model": to_official_state_dict(hf_model, RT_DETR_RULES)}, tmp_path / "w.pth")
    del hf_model.model.decoder.layers[3:]
    detector = load_detector(weights=tmp_path / "w.pth")
    assert_same_outputs(detector, hf_model, make_random_images(160, 160))


def patch_heads_with_silu(hf_model):
    """Replace the heads' activation, for which transformers has no setting."""

    def forward(layers, x):
        for layer in layers[:-1]:
            x = nn.functional.silu(layer(x))
        return layers[-1](x)

    for name, module in hf_model.named_modules():
        if re.search(r"(query_pos_head|bbox_head|bbox_embed\.\d|reg_conf)$", name):
            module.forward = partial(forward, module.layers)


@pytest.mark.slow
def test_deim_rt_detr_is_identified_by_its_keys(tmp_path):
    hf_model = save_random_hf_model(
        tmp_path / "hub", "rtdetr_v2_r18", decoder_activation_function="silu"
    )
    hf_model.model.decoder.query_pos_head.layers = MLP([4, 256, 256, 256]).double().layers
    torch.save({"model": to_official_state_dict(hf_model, RT_DETR_RULES)}, tmp_path / "w.pth")
    patch_heads_with_silu(hf_model)
    detector = load_detector(weights=tmp_path / "w.pth")
    assert_same_outputs(detector, hf_model, make_random_images(160, 160))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "is_deim"), [("n", True), ("s", False)])
def test_d_fine_and_deim_require_a_config(size, is_deim, tmp_path):
    activation = "silu" if is_deim else "relu"
    hf_model = save_random_hf_model(
        tmp_path / "hub", f"dfine_{size}", decoder_activation_function=activation
    )
    hf_model.model.decoder.reg_scale.data.fill_(4)
    feature_map_size = (40, 40) if size == "n" else (80, 80)
    state_dict = to_official_state_dict(hf_model, D_FINE_RULES, feature_map_size)
    state_dict["decoder.reg_scale"] = state_dict["decoder.reg_scale"].long()
    path = tmp_path / "w.pth"
    torch.save({"model": state_dict}, path)
    with pytest.raises(InputError, match=f"could be dfine_{size} or deim_dfine_{size}"):
        load_detector(weights=path)
    detector = load_detector(f"deim_dfine_{size}" if is_deim else f"dfine_{size}", path)
    if is_deim:
        patch_heads_with_silu(hf_model)
    assert_same_outputs(detector, hf_model, make_random_images(256, 384))
    assert get_model_metadata(detector).preparation[0]["scale"] == (640, 640)


@pytest.mark.parametrize(
    ("saved_name", "config_name"), [("deim_dfine_n", "dfine_n"), ("dfine_n", "deim_dfine_n")]
)
def test_native_checkpoint_is_rejected_by_a_config_with_another_activation(
    saved_name, config_name, tmp_path
):
    path = save_untrained_checkpoint(saved_name, tmp_path)
    for load in (load_detector, partial(init_detector, device="cpu")):
        with pytest.raises(InputError, match="in their head, and this config has"):
            load(make_tiny_config(config_name), str(path))
