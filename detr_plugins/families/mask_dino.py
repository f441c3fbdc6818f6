"""The checkpoints of Mask DINO."""

from ..heads.spec import CLASSIFIER_WEIGHT_KEY
from .family_spec import (
    Family,
    KeyLayout,
    KeyRules,
    StateDict,
    StoredSettings,
    identify_by_backbone,
)
from .key_mappings import DEFORMABLE_DETR_RULES

_COCO_PANOPTIC_CLASS_COUNT = 133
_OFFICIAL_RULES: KeyRules = [
    (r"^criterion\.", None),
    (r"^backbone\.stem\.", "backbone."),
    *((rf"^backbone\.res{n + 1}\.", f"backbone.layer{n}.") for n in range(1, 5)),
    (r"\.conv(\d)\.norm\.", r".bn\1."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
    (r"^sem_seg_head\.(pixel_decoder|predictor)\.", ""),
    *(
        (rf"^{old}\.", f"transformer.pixel_decoder.{new}.")
        for old, new in {
            r"adapter_1\.norm": "lateral.1",
            "adapter_1": "lateral.0",
            r"layer_1\.norm": "blend.1",
            "layer_1": "blend.0",
            "mask_features": "output",
        }.items()
    ),
    (r"^decoder[._]norm\.", "bbox_head.norm."),
    (r"^mask_embed\.", "bbox_head.mask_embedding."),
    (r"^(_bbox_embed|(decoder\.)?bbox_embed\.\d+)\.", "bbox_head.regressors.0."),
    (r"^label_enc\.weight", "denoising.labels"),
    *DEFORMABLE_DETR_RULES,
]


def _identify_config(state_dict: StateDict, settings: StoredSettings) -> str:
    is_panoptic = len(state_dict[CLASSIFIER_WEIGHT_KEY]) == _COCO_PANOPTIC_CLASS_COUNT
    variant = "_panoptic" if is_panoptic else ""
    return identify_by_backbone("mask_dino_{backbone}{dc5}" + variant, state_dict, settings)


FAMILY = Family(
    example_config="mask_dino_r50",
    signature_keys=["transformer.pixel_decoder.output.weight"],
    identify_config=_identify_config,
    layouts=[KeyLayout(r"^sem_seg_head\.predictor\.enc_output\.", _OFFICIAL_RULES)],
    positions_type="BoxPositions",
)
