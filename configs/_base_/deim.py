"""What DEIM changes in D-FINE. Two bases cannot set one key, so each config copies these."""

deim = dict(
    model=dict(
        backbone=dict(frozen=False),
        transformer=dict(activation="silu", positions=dict(activation="silu")),
        bbox_head=dict(activation="silu"),
        loss=dict(class_term="MatchabilityTerm"),
    ),
    pipeline=[
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="GridMosaic", scale=320, prob=0.5),
        dict(type="TorchvisionTransform", name="RandomPhotometricDistort", p=0.5),
        dict(type="TorchvisionTransform", name="RandomZoomOut", p=0.5, on_mosaics=False),
        dict(type="TorchvisionTransform", name="RandomIoUCrop", prob=0.8, on_mosaics=False),
        dict(type="RandomFlip", prob=0.5),
        dict(type="Resize", scale=(640, 640), keep_ratio=False, backend="pillow"),
        dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1), keep_empty=False),
        dict(type="BlendMixUp", prob=0.5),
        dict(type="PackDetInputs"),
    ],
)
