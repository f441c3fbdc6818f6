_base_ = "dfine_m.py"
based_on = "dfine_s"

model = dict(
    backbone=dict(arch="b0", init_cfg=dict(checkpoint="timm/hgnetv2_b0.ssld_stage1_in22k_in1k")),
    neck=dict(in_channels=[256, 512, 1024], block_width=64, depth=1),
    transformer=dict(decoder_layers=3),
)
train_dataloader = dict(collate_fn=dict(unchanged_weight=20))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.5))))
