_base_ = "anchor_detr_r50.py"
based_on = "anchor_detr_r50_dc5"

model = dict(backbone=dict(type="DilatedResNet"))
