_base_ = "retinanet_dpt_tiny.py"
based_on = "retinanet_dpt_medium"

model = dict(backbone=dict(arch="medium"))
