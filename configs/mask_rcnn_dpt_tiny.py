# The ImageNet weights are at https://github.com/CASIA-IVA-Lab/DPT, under classification.
# Pass them with --cfg-options model.backbone.init_cfg.checkpoint=FILE.
_base_ = ["mmdet::_base_/models/mask-rcnn_r50_fpn.py", "_base_/dpt_1x.py"]
based_on = "mask_rcnn_dpt_tiny"

model = dict(
    backbone=dict(
        _delete_=True,
        type="DePatchPVT",
        arch="tiny",
        init_cfg=dict(type="PublishedWeights", checkpoint=None),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
)
_base_.train_pipeline[1].with_mask = True
train_dataloader = dict(dataset=dict(pipeline=_base_.train_pipeline))
val_evaluator = dict(metric=["bbox", "segm"])
test_evaluator = val_evaluator
optim_wrapper = dict(optimizer=dict(lr=2e-4))
