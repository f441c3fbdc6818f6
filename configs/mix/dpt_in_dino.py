# Pass ImageNet weights with --cfg-options model.backbone.init_cfg.checkpoint=FILE.
_base_ = "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"
custom_imports = dict(imports=["detr_plugins"])

model = dict(
    backbone=dict(
        _delete_=True,
        type="DePatchPVT",
        arch="tiny",
        out_indices=(1, 2, 3),
        init_cfg=dict(type="Pretrained", checkpoint=None),
    ),
    neck=dict(in_channels=[128, 320, 512]),
)
