_base_ = "retinanet_dpt_tiny_3x.py"
based_on = "retinanet_dpt_small_3x"

model = dict(backbone=dict(arch="small"))
