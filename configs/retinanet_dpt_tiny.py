# The ImageNet weights are at https://github.com/CASIA-IVA-Lab/DPT, under classification.
# Pass them with --cfg-options model.backbone.init_cfg.checkpoint=FILE.
_base_ = ["mmdet::_base_/models/retinanet_r50_fpn.py", "_base_/dpt_1x.py"]
based_on = "retinanet_dpt_tiny"

model = dict(
    backbone=dict(
        _delete_=True,
        type="DePatchPVT",
        arch="tiny",
        init_cfg=dict(type="PublishedWeights", checkpoint=None),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
)
