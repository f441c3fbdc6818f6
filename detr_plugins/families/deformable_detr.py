"""The checkpoints of Deformable DETR."""

from collections.abc import Mapping
from typing import Any

from ..heads.spec import to_first_copy_key
from .family_spec import (
    Family,
    KeyLayout,
    MMDetModel,
    MMDetVariant,
    ModelSettings,
    StateDict,
    StoredSettings,
    identify_by_backbone,
)
from .key_mappings import DEFORMABLE_DETR_RULES


def _identify_config(state_dict: StateDict, settings: StoredSettings) -> str:
    if "transformer.queries.proposer.norm.weight" in state_dict:
        variant = "_two_stage"
    elif len(state_dict["transformer.level_embedding"]) == 1:
        variant = "_single_scale"
    else:  # Files store a shared head once for each layer.
        is_head_shared = all(
            tensor.equal(state_dict[to_first_copy_key(key)]) for key, tensor in state_dict.items()
        )
        variant = "" if is_head_shared else "_refine"
    template = "deformable_detr_{backbone}" + variant + "{dc5}"
    return identify_by_backbone(template, state_dict, settings)


def _select_mmdet_variant(mmdet_settings: Mapping[str, Any]) -> MMDetVariant:
    has_refinement = mmdet_settings.get("with_box_refine")
    name = "deformable_detr_r50_refine" if has_refinement else "deformable_detr_r50"
    updates: ModelSettings = {}
    if mmdet_settings.get("as_two_stage"):
        name = "deformable_detr_r50_two_stage"
        if not has_refinement:
            updates = {"transformer.refinement": None, "bbox_head.shared": True}
    return MMDetVariant(name, updates, consumed_keys=("with_box_refine", "as_two_stage"))


FAMILY = Family(
    example_config="deformable_detr_r50",
    signature_keys=["transformer.level_embedding"],
    identify_config=_identify_config,
    layouts=[KeyLayout(r"^transformer\.level_embed", DEFORMABLE_DETR_RULES)],
    mmdet_model=MMDetModel(
        "DeformableDETR",
        "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
        _select_mmdet_variant,
    ),
)
