"""What all sizes of RF-DETR share. Its recipe is for fine-tuning; COCO's is not published."""

_base_ = ["runtime.py", "data.py"]

model = dict(
    type="SetPredictionDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="WindowedViT",
        init_cfg=dict(type="PublishedWeights", checkpoint="facebook/dinov2-small"),
    ),
    neck=dict(type="Projector", in_channels=[384] * 4, out_channels=256),
    transformer=dict(
        type="DetrTransformer",
        dropout=0.0,
        encoder_layers=0,
        num_queries=300,
        queries=dict(type="GroupedQueries", groups=13),
        positions=dict(type="NoCellPositions"),
        self_attention=dict(type="GroupSelfAttention"),
        cross_attention=dict(type="DeformableAttention", heads=16, levels=1, points=2),
    ),
    bbox_head=dict(type="GroupedHead", num_classes=80, groups=13),
    loss=dict(class_term="IoUAwareTerm"),
    test_cfg=dict(max_per_img=300),
)

# Each size's config sets the scales. A training image is stretched to the largest of eleven sizes,
# and its batch is then shrunk to one of them.
_sides = [(4200, side) for side in (400, 500, 600)]
_crop = [
    dict(type="RandomChoiceResize", resize_type="ShortSideResize", scales=_sides),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
]
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomApply", transforms=_crop, prob=0.5),
    dict(type="Resize", keep_ratio=False, backend="pillow"),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="Resize", keep_ratio=False, backend="pillow"),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(
    batch_size=4,
    batch_sampler=None,
    collate_fn=dict(type="resizing_collate", unchanged_weight=1, interpolation="bilinear"),
)
default_hooks = dict(
    tuning=dict(grid=1, compile_from=15_000),
    averaging=dict(type="EMAHook", ema_type="WarmAverage", momentum=0.007, warm_up=100),
)
optim_wrapper = dict(
    constructor="LayerDecayConstructor",
    clip_grad=dict(max_norm=0.1),
    paramwise_cfg=dict(
        decay_rate=0.8,
        custom_keys={
            "backbone": dict(lr_mult=1.5 * 0.7**2),
            "transformer.decoder": dict(lr_mult=0.7),
            "transformer.norm": dict(lr_mult=0.7),
            "transformer.queries.position": dict(lr_mult=0.7),
        },
    ),
)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=100, val_interval=1)
param_scheduler = []
auto_scale_lr = dict(enable=False, base_batch_size=4)
fine_tuning = dict(replaces=[], lr=None, warm_up=False)
fine_tuning_batch = 4
# In few steps, a new decoder's gradients harm DINOv2, and more groups cost more than they give.
short_run = dict(min_batch_size=1, lr=4e-4, freeze_backbone=True, query_groups=3)
