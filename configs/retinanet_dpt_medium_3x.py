_base_ = "retinanet_dpt_tiny_3x.py"
based_on = "retinanet_dpt_medium_3x"

model = dict(backbone=dict(arch="medium"))
