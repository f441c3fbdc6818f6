# The ImageNet weights are at https://github.com/CASIA-IVA-Lab/DPT, under classification.
# Pass them with --cfg-options model.backbone.init_cfg.checkpoint=FILE.
_base_ = "detr_r50.py"
based_on = "detr_dpt_small"

model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(
        _delete_=True,
        type="DePatchPVT",
        arch="small",
        out_indices=(3,),
        init_cfg=dict(type="PublishedWeights", checkpoint=None),
    ),
    neck=dict(in_channels=[512]),
    bbox_head=dict(coco_rows=False),
)
_base_.train_pipeline[3] = dict(
    type="RandomChoiceResize",
    resize_type="ShortSideResize",
    scales=[(1333, side) for side in range(640, 801, 32)],
)
train_dataloader = dict(dataset=dict(pipeline=_base_.train_pipeline))
fine_tuning = dict(replaces=[_base_.train_pipeline[3]])
train_cfg = dict(max_epochs=50)
param_scheduler = [dict(type="MultiStepLR", milestones=[33])]
auto_scale_lr = dict(base_batch_size=16)
