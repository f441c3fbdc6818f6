"""What all the set-prediction recipes share."""

_base_ = ["runtime.py", "data.py"]

model = dict(
    type="SetPredictionDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="ResNet",
        depth=50,
        out_indices=(3,),
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        norm_eval=True,
        init_cfg=dict(type="PublishedWeights", checkpoint="timm/resnet50.tv_in1k"),
    ),
    neck=dict(
        type="ChannelMapper",
        in_channels=[2048],
        out_channels=256,
        kernel_size=1,
        act_cfg=None,
        bias=True,
    ),
    bbox_head=dict(type="BoxClassHead", num_classes=80),
    test_cfg=dict(max_per_img=100),
)
optim_wrapper = dict(
    clip_grad=dict(max_norm=0.1), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1)))
)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=50, val_interval=1)
param_scheduler = [dict(type="MultiStepLR", milestones=[40])]
auto_scale_lr = dict(enable=False, base_batch_size=16)
