"""A reduced Deformable DETR that learns the generated shapes from scratch on a CPU."""

_base_ = "../configs/deformable_detr_r50_two_stage.py"

model = dict(
    backbone=dict(
        depth=18,
        base_channels=16,
        frozen_stages=-1,
        norm_eval=False,
        init_cfg=None,
        norm_cfg=dict(type="BN", requires_grad=True),
    ),
    neck=dict(in_channels=[32, 64, 128], out_channels=64, num_outs=3, norm_cfg=dict(num_groups=8)),
    transformer=dict(
        width=64,
        heads=4,
        hidden=128,
        levels=3,
        encoder_layers=1,
        decoder_layers=2,
        num_queries=20,
        dropout=0.0,
    ),
    test_cfg=dict(max_per_img=20),
)
_load = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
_resize, _pack = dict(type="Resize", scale=(128, 128), keep_ratio=True), dict(type="PackDetInputs")
train_dataloader = dict(
    batch_size=8, dataset=dict(pipeline=[*_load, dict(type="RandomFlip", prob=0.5), _resize, _pack])
)
val_dataloader = dict(batch_size=8, dataset=dict(pipeline=[*_load, _resize, _pack]))
test_dataloader = val_dataloader

optim_wrapper = dict(
    optimizer=dict(lr=1e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=1.0)))
)
train_cfg = dict(max_epochs=16, val_interval=2)
param_scheduler = [dict(type="MultiStepLR", milestones=[13])]
auto_scale_lr = dict(base_batch_size=8)
default_hooks = dict(
    checkpoint=dict(interval=2), logger=dict(interval=40), report=dict(type="ReportHook")
)
randomness = dict(seed=0)
