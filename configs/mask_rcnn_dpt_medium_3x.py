_base_ = "mask_rcnn_dpt_tiny_3x.py"
based_on = "mask_rcnn_dpt_medium_3x"

model = dict(backbone=dict(arch="medium"))
