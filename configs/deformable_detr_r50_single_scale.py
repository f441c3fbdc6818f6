_base_ = "deformable_detr_r50.py"
based_on = "deformable_detr_r50_single_scale"

model = dict(
    backbone=dict(out_indices=(3,)),
    neck=dict(in_channels=[2048], num_outs=1),
    transformer=dict(levels=1),
)
