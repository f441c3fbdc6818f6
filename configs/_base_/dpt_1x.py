"""The DPT paper's 12-epoch recipe for RetinaNet and Mask R-CNN."""

_base_ = ["runtime.py", "data.py"]

_resizing = dict(type="RandomChoiceResize", resize_type="ShortSideResize", scales=[(1333, 800)])
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    _resizing,
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
fine_tuning = dict(replaces=[_resizing])
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=12, val_interval=1)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[8, 11]),
]
auto_scale_lr = dict(enable=False, base_batch_size=16)
