_base_ = "_base_/real_time.py"
based_on = "rtdetr_v2_r50"

model = dict(
    backbone=dict(
        type="ResNetD",
        depth=50,
        out_indices=(1, 2, 3),
        frozen_stages=0,
        norm_cfg=dict(type="BN", requires_grad=False),
        norm_eval=True,
        init_cfg=dict(type="PublishedWeights", checkpoint="timm/resnet50d.ra2_in1k"),
    ),
    neck=dict(in_channels=[512, 1024, 2048], block_width=256),
    transformer=dict(refinement=dict(type="BoxRefinement", look_forward_twice=True)),
    bbox_head=dict(type="BoxClassHead", shared=False),
    denoising=dict(groups_if_empty=1),
    loss=dict(class_term="VarifocalTerm"),
)
train_dataloader = dict(batch_size=16)
auto_scale_lr = dict(enable=False, base_batch_size=16)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))))
param_scheduler = [dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=2000)]
train_cfg = dict(max_epochs=72)
default_hooks = dict(averaging=dict(warm_up=2000), closing=dict(start=71 / 72))
