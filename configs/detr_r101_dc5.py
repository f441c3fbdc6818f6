_base_ = "detr_r101.py"
based_on = "detr_r101_dc5"

model = dict(backbone=dict(type="DilatedResNet"))
