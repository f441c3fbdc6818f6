"""The checkpoints of DINO."""

from functools import partial

from .family_spec import Family, MMDetModel, identify_by_backbone

FAMILY = Family(
    example_config="dino_r50",
    signature_keys=["transformer.queries.proposer.norm.weight", "transformer.queries.content"],
    identify_config=partial(identify_by_backbone, "dino_{backbone}{dc5}"),
    mmdet_model=MMDetModel("DINO", "dino/dino-4scale_r50_8xb2-12e_coco.py"),
    positions_type="BoxPositions",
)
