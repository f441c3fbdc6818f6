"""The first step of the panoptic recipe: DETR on the boxes of things and stuff."""

_base_ = "detr_r50.py"
based_on = "detr_r50_panoptic_boxes"

model = dict(bbox_head=dict(num_classes=133))
_base_.train_pipeline[1] = dict(type="LoadSegments")
_base_.test_pipeline[1] = dict(type="LoadSegments")
train_dataloader = dict(dataset=dict(panoptic=True, pipeline=_base_.train_pipeline))
val_dataloader = dict(dataset=dict(panoptic=True, pipeline=_base_.test_pipeline))
test_dataloader = val_dataloader
