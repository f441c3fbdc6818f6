"""It follows the paper's description. docs/models.md lists what we had to choose."""

_base_ = "_base_/detector_r50.py"
based_on = "dynamic_detr_r50"

model = dict(
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(
        _delete_=True,
        type="FPN",
        in_channels=[512, 1024, 2048],
        out_channels=256,
        num_outs=5,
        add_extra_convs="on_output",
    ),
    transformer=dict(
        type="DetrTransformer",
        heads=4,
        hidden=1024,
        dropout=0.0,
        final_norm=False,
        num_queries=300,
        encoder=dict(type="DynamicEncoder", blocks=6),
        queries=dict(type="WholeImageQueries"),
        positions=dict(type="NoPositions"),
        cross_attention=dict(type="RegionAttention"),
        refinement=dict(type="BoxRefinement"),
    ),
    bbox_head=dict(type="DeltaBoxHead", shared=False, size_bias=None, coco_rows=False),
)
train_cfg = dict(max_epochs=12)
param_scheduler = [dict(type="MultiStepLR", milestones=[8, 11])]
