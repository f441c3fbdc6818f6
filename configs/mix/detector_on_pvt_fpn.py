_base_ = "../deformable_detr_r50.py"

_weights = "https://github.com/whai362/PVT/releases/download/v2/pvt_tiny.pth"
model = dict(
    backbone=dict(
        _delete_=True,
        type="PyramidVisionTransformer",
        num_layers=[2, 2, 2, 2],
        out_indices=(1, 2, 3),
        init_cfg=dict(type="Pretrained", checkpoint=_weights),
    ),
    neck=dict(_delete_=True, type="FPN", in_channels=[128, 320, 512], out_channels=256, num_outs=4),
)
