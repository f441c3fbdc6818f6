_base_ = "detr_r50.py"
based_on = "detr_r50_dc5"

model = dict(backbone=dict(type="DilatedResNet"))
