"""The checkpoints of DAB-DETR."""

from functools import partial

from .family_spec import Family, MMDetModel, identify_by_backbone

FAMILY = Family(
    example_config="dab_detr_r50",
    signature_keys=["transformer.queries.box_logits"],
    identify_config=partial(identify_by_backbone, "dab_detr_{backbone}{dc5}"),
    mmdet_model=MMDetModel("DABDETR", "dab_detr/dab-detr_r50_8xb2-50e_coco.py"),
    positions_type="ModulatedPositions",
)
