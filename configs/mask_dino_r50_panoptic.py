_base_ = "mask_dino_r50.py"
based_on = "mask_dino_r50_panoptic"

model = dict(
    transformer=dict(queries=dict(from_masks=False)),
    bbox_head=dict(num_classes=133),
    test_cfg=dict(panoptic=True, mask_threshold=0.25),
)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadSegments"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="LargeScaleJitter", scale=(1024, 1024), keep_vanished=True),
    dict(type="PackDetInputs"),
]
fine_tuning = dict(replaces=[train_pipeline[3]])
train_dataloader = dict(dataset=dict(panoptic=True, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(panoptic=True))
test_dataloader = val_dataloader
val_evaluator = dict(_delete_=True, type="PanopticMetric")
test_evaluator = val_evaluator
