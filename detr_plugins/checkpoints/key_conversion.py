"""Detecting the key layout of a state dict, and converting its keys to this package's."""

import re
from collections.abc import Sequence

import torch

from ..errors import InputError
from ..families import LAYOUTS, key_mappings
from ..families.family_spec import KeyLayout, KeyRules, StateDict

# The first match is used.
_BACKBONE_LAYOUTS = [
    KeyLayout(r"(^|\.)block1\.0\.attn\.kv\.", key_mappings.DPT_RULES),
    KeyLayout(r"\.layer_scale1\.lambda1$", key_mappings.HF_DINOV2_RULES),
    KeyLayout(r"embedder\.embedder", key_mappings.HF_RESNET_RULES),
    KeyLayout(r"^(backbone\.)?conv1\.6\.weight", key_mappings.TIMM_RESNET_D_RULES),
    KeyLayout(r"^(backbone\.)?stages_0\.", key_mappings.TIMM_FEATURES_RULES),
]
_IDENTITY_LAYOUT = KeyLayout("", [])
# The parameter that the placeholder key QUERIES becomes, by a pattern that another key matches.
_QUERY_PARAMETERS = {
    "reference_points": "embedding",
    "proposer": "content",
    "cell_scale": "box_logits",
}


def rename_keys(state_dict: StateDict, rules: KeyRules) -> StateDict:
    renamed = {}
    for key, tensor in state_dict.items():
        for pattern, replacement in rules:
            if replacement is not None:
                key = re.sub(pattern, replacement, key)
            elif re.search(pattern, key):
                break
        else:
            renamed[key] = tensor
    return renamed


def _has_key(state_dict: StateDict, pattern: str) -> bool:
    return any(re.search(pattern, key) for key in state_dict)


def detect_layout(state_dict: StateDict) -> KeyLayout:
    return _find_layout(state_dict, LAYOUTS)


def _find_layout(state_dict: StateDict, layouts: Sequence[KeyLayout]) -> KeyLayout:
    matches = (layout for layout in layouts if _has_key(state_dict, layout.key_pattern))
    return next(matches, _IDENTITY_LAYOUT)


def _fuse_qkv_projections(state_dict: StateDict, attention_name: str, fused_name: str) -> None:
    """Concatenate the query, key and value projections of each module named `attention_name`."""
    for key in [key for key in state_dict if f".{attention_name}.q_proj." in key]:
        projections = [state_dict.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        state_dict[key.replace("q_proj", fused_name)] = torch.cat(projections)


def convert_backbone_keys(state_dict: StateDict) -> StateDict:
    state_dict = rename_keys(state_dict, _find_layout(state_dict, _BACKBONE_LAYOUTS).rules)
    _fuse_qkv_projections(state_dict, "attn", "qkv")
    return state_dict


def convert_detector_keys(state_dict: StateDict) -> StateDict:
    """Return the state dict of a set-prediction detector or a backbone, with this package's keys."""
    if _has_key(state_dict, r"^bbox_head\.transformer\."):
        raise InputError("These DETR weights are in MMDetection 2's layout, which cannot be read.")
    layout = detect_layout(state_dict)
    if layout.rules:
        convert_tensors = layout.convert_tensors or _convert_detr_tensors
        state_dict = convert_tensors(rename_keys(state_dict, layout.rules))
    return convert_backbone_keys(state_dict)


def _add_neck_biases(state_dict: StateDict) -> None:
    """Add zeros where MMDetection omits the bias of a convolution that precedes a normalization."""
    for key, weight in list(state_dict.items()):
        if re.fullmatch(r"neck\.\w*convs\..*\.conv\.weight", key):
            state_dict.setdefault(
                key.removesuffix("weight") + "bias", weight.new_zeros(len(weight))
            )


def _number_last_head_copy(state_dict: StateDict) -> None:
    """Replace the placeholder LAST with the index after all other copies of that head module."""
    prefixes = {".".join(key.split(".")[:3]) for key in state_dict if ".LAST." not in key}
    for key in [key for key in state_dict if ".LAST." in key]:
        copy_count = sum(prefix.startswith(key.partition("LAST")[0]) for prefix in prefixes)
        state_dict[key.replace("LAST", str(copy_count))] = state_dict.pop(key)


def _convert_detr_tensors(state_dict: StateDict) -> StateDict:
    """Make the changes that key rules cannot express, and resolve their placeholder keys."""
    _fuse_qkv_projections(state_dict, "branch", "inputs")
    _add_neck_biases(state_dict)
    _number_last_head_copy(state_dict)
    if "LABELS_THEN_CONTENT" in state_dict:
        table = state_dict.pop("LABELS_THEN_CONTENT")
        state_dict["denoising.labels"] = table[:-1]
        state_dict["transformer.queries.content"] = table[-1]
    if "QUERIES" in state_dict:
        names = (
            name for pattern, name in _QUERY_PARAMETERS.items() if _has_key(state_dict, pattern)
        )
        parameter_name = next(names, "position")
        state_dict[f"transformer.queries.{parameter_name}"] = state_dict.pop("QUERIES")
    return state_dict
