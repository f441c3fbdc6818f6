_base_ = "_base_/detector_r50.py"
based_on = "anchor_detr_r50"

model = dict(
    neck=dict(norm_cfg=dict(type="GN", num_groups=32)),
    transformer=dict(
        type="DetrTransformer",
        hidden=1024,
        dropout=0.0,
        final_norm=False,
        xavier=False,
        num_queries=900,
        queries=dict(type="PatternQueries", patterns=3),
        positions=dict(type="AxisPositions"),
        attention=dict(type="RowColumnAttention"),
    ),
    bbox_head=dict(size_bias=-2.0),
)
auto_scale_lr = dict(base_batch_size=8)
