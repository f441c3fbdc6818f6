"""The checkpoints of Dynamic DETR."""

from functools import partial

from .family_spec import Family, identify_by_backbone

FAMILY = Family(
    example_config="dynamic_detr_r50",
    signature_keys=["transformer.queries.boxes"],
    identify_config=partial(identify_by_backbone, "dynamic_detr_{backbone}{dc5}"),
    positions_type="NoPositions",
)
