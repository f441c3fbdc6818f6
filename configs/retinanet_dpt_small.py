_base_ = "retinanet_dpt_tiny.py"
based_on = "retinanet_dpt_small"

model = dict(backbone=dict(arch="small"))
