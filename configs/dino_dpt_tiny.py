# The ImageNet weights are at https://github.com/CASIA-IVA-Lab/DPT, under classification.
# Pass them with --cfg-options model.backbone.init_cfg.checkpoint=FILE.
_base_ = "dino_r50.py"
based_on = "dino_dpt_tiny"

model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(
        _delete_=True,
        type="DePatchPVT",
        arch="tiny",
        out_indices=(1, 2, 3),
        init_cfg=dict(type="PublishedWeights", checkpoint=None),
    ),
    neck=dict(in_channels=[128, 320, 512]),
)
