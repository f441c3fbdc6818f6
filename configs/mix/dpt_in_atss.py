# Pass ImageNet weights with --cfg-options model.backbone.init_cfg.checkpoint=FILE.
_base_ = "mmdet::atss/atss_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["detr_plugins"])

model = dict(
    backbone=dict(
        _delete_=True,
        type="DePatchPVT",
        arch="tiny",
        init_cfg=dict(type="Pretrained", checkpoint=None),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=1e-4))
