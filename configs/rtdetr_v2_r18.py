_base_ = "rtdetr_v2_r50.py"
based_on = "rtdetr_v2_r18"

model = dict(
    backbone=dict(
        depth=18,
        frozen_stages=-1,
        norm_cfg=dict(requires_grad=True),
        norm_eval=False,
        init_cfg=dict(checkpoint="timm/resnet18d.ra2_in1k"),
    ),
    neck=dict(in_channels=[128, 256, 512], block_width=128),
    transformer=dict(decoder_layers=3),
)
train_dataloader = dict(collate_fn=dict(type="pseudo_collate"))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(_delete_=True)))
train_cfg = dict(max_epochs=120)
default_hooks = dict(closing=dict(start=117 / 120))
