_base_ = "_base_/detector_r50.py"
based_on = "deformable_detr_r50"

model = dict(
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(in_channels=[512, 1024, 2048], num_outs=4, norm_cfg=dict(type="GN", num_groups=32)),
    transformer=dict(type="DeformableTransformer", num_queries=300, backend="auto"),
    bbox_head=dict(size_bias=-2.0),
)
optim_wrapper = dict(
    optimizer=dict(lr=2e-4),
    paramwise_cfg=dict(
        custom_keys=dict(sampling_offsets=dict(lr_mult=0.1), reference_points=dict(lr_mult=0.1))
    ),
)
auto_scale_lr = dict(base_batch_size=32)
