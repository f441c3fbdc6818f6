_base_ = "dfine_l.py"
based_on = "dfine_x"

model = dict(
    backbone=dict(arch="b5", init_cfg=dict(checkpoint="timm/hgnetv2_b5.ssld_stage1_in22k_in1k")),
    neck=dict(width=384, hidden=2048, block_width=192),
    bbox_head=dict(reach=8.0),
)
train_dataloader = dict(collate_fn=dict(unchanged_weight=3))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.01))))
