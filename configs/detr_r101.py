_base_ = "detr_r50.py"
based_on = "detr_r101"

model = dict(backbone=dict(depth=101, init_cfg=dict(checkpoint="timm/resnet101.tv_in1k")))
