"""The checkpoints of Anchor DETR."""

from functools import partial

from .family_spec import Family, KeyLayout, identify_by_backbone
from .key_mappings import DEFORMABLE_DETR_RULES

FAMILY = Family(
    example_config="anchor_detr_r50",
    signature_keys=["transformer.queries.patterns"],
    identify_config=partial(identify_by_backbone, "anchor_detr_{backbone}{dc5}"),
    layouts=[KeyLayout(r"^transformer\.pattern", DEFORMABLE_DETR_RULES)],
    positions_type="AxisPositions",
)
