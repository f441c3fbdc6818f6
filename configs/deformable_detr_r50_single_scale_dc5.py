_base_ = "deformable_detr_r50_single_scale.py"
based_on = "deformable_detr_r50_single_scale_dc5"

model = dict(backbone=dict(type="DilatedResNet"))
