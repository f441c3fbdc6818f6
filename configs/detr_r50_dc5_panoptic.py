_base_ = "detr_r50_panoptic.py"
based_on = "detr_r50_dc5_panoptic"

model = dict(backbone=dict(type="DilatedResNet"))
