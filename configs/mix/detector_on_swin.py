_base_ = "../deformable_detr_r50.py"

_weights = "https://github.com/SwinTransformer/storage/releases/download/v1.0.0/swin_tiny_patch4_window7_224.pth"
model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinTransformer",
        out_indices=(1, 2, 3),
        convert_weights=True,
        init_cfg=dict(type="Pretrained", checkpoint=_weights),
    ),
    neck=dict(in_channels=[192, 384, 768]),
)
