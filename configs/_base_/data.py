"""DETR's augmentation, and testing at 800×1333."""

_choice = dict(type="RandomChoiceResize", resize_type="ShortSideResize")
_resize = dict(**_choice, scales=[(1333, side) for side in range(480, 801, 32)])
_crop = [
    dict(**_choice, scales=[(4200, side) for side in (400, 500, 600)]),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
]
_resizing = dict(type="RandomChoice", transforms=[[_resize], [*_crop, _resize]])
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomFlip", prob=0.5),
    _resizing,
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="ShortSideResize", scale=(1333, 800)),
    dict(type="PackDetInputs"),
]
fine_tuning = dict(replaces=[_resizing])  # with a resizing that is chosen from the data

train_dataloader = dict(
    batch_size=2,
    pin_memory=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    batch_sampler=dict(type="AspectRatioBatchSampler"),
    dataset=dict(type="CocoFolderDataset", pipeline=train_pipeline),
)
val_dataloader = dict(  # Without a batch_size, it follows from the device and the model.
    pin_memory=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="CocoFolderDataset", test_mode=True, pipeline=test_pipeline),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="DetectionMetric")
test_evaluator = val_evaluator
