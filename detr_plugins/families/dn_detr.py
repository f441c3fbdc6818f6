"""The checkpoints of DN-DETR."""

from functools import partial

from .family_spec import Family, identify_by_backbone

FAMILY = Family(
    example_config="dn_detr_r50",
    signature_keys=["transformer.queries.box_logits", "transformer.queries.content"],
    identify_config=partial(identify_by_backbone, "dn_detr_{backbone}{dc5}"),
    positions_type="ModulatedPositions",
)
