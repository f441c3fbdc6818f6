"""The checkpoints of DETR."""

from .family_spec import (
    Family,
    KeyLayout,
    MMDetModel,
    StateDict,
    StoredSettings,
    identify_by_backbone,
)
from .key_mappings import DETR_RULES, HF_DETR_RULES, MMDET_RULES


def _identify_config(state_dict: StateDict, settings: StoredSettings) -> str:
    variant = "_panoptic" if "mask_head.output.weight" in state_dict else ""
    return identify_by_backbone("detr_{backbone}{dc5}" + variant, state_dict, settings)


FAMILY = Family(
    example_config="detr_r50",
    signature_keys=["transformer.queries.position"],
    identify_config=_identify_config,
    layouts=[  # Later papers use these layouts too.
        KeyLayout(r"^encoder\.layers\.0\.norms\.", MMDET_RULES),
        KeyLayout(r"\.self_attn_layer_norm\.", HF_DETR_RULES),
        KeyLayout(r"^(detr\.)?transformer\.encoder\.layers\.", DETR_RULES),
    ],
    mmdet_model=MMDetModel("DETR", "detr/detr_r50_8xb2-150e_coco.py"),
)
