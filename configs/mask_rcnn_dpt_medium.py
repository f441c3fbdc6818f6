_base_ = "mask_rcnn_dpt_tiny.py"
based_on = "mask_rcnn_dpt_medium"

model = dict(backbone=dict(arch="medium"))
