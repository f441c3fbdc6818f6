_base_ = "rtdetr_v2_r50.py"
based_on = "rtdetr_v2_r101"

model = dict(
    backbone=dict(depth=101, init_cfg=dict(checkpoint="timm/resnet101d.ra2_in1k")),
    neck=dict(width=384, hidden=2048, block_width=384),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.01))))
