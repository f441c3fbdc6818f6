"""The mask head, trained on a frozen detector that knows things and stuff.

Train that detector with detr_r50_panoptic_boxes.py, and pass it as `load_from`.
"""

_base_ = "detr_r50_panoptic_boxes.py"
based_on = "detr_r50_panoptic"

model = dict(
    backbone=dict(out_indices=(0, 1, 2, 3)),
    mask_head=dict(type="QueryMaskHead"),
    train_cfg=dict(freeze_detector=True),
    test_cfg=dict(mask_threshold=0.85),
)
val_evaluator = dict(type="PanopticMetric")
test_evaluator = val_evaluator
train_cfg = dict(max_epochs=25)
param_scheduler = [dict(type="MultiStepLR", milestones=[15])]
auto_scale_lr = dict(base_batch_size=16)
