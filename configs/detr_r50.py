_base_ = "_base_/detector_r50.py"
based_on = "detr_r50"

# PyTorch's own initialization, which the authors kept.
_neck_init = dict(
    type="Kaiming",
    layer="Conv2d",
    a=5**0.5,
    mode="fan_in",
    nonlinearity="leaky_relu",
    distribution="uniform",
)
model = dict(
    neck=dict(init_cfg=_neck_init),
    transformer=dict(type="DetrTransformer", num_queries=100),
    bbox_head=dict(scoring="softmax", size_bias=None),
)
train_cfg = dict(max_epochs=300)
param_scheduler = [dict(type="MultiStepLR", milestones=[200])]
auto_scale_lr = dict(base_batch_size=64)
