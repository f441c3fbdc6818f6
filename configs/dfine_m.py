_base_ = "dfine_l.py"
based_on = "dfine_m"

model = dict(
    backbone=dict(
        arch="b2", frozen=False, init_cfg=dict(checkpoint="timm/hgnetv2_b2.ssld_stage1_in22k_in1k")
    ),
    neck=dict(in_channels=[384, 768, 1536], depth=2),
    transformer=dict(decoder_layers=4),
)
train_dataloader = dict(collate_fn=dict(unchanged_weight=6))
optim_wrapper = dict(
    optimizer=dict(lr=2e-4, weight_decay=1e-4),
    paramwise_cfg=dict(bias_decay_mult=0.0, custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
train_cfg = dict(max_epochs=132)
default_hooks = dict(closing=dict(start=120 / 132))
