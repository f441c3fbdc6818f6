"""What RT-DETRv2 and D-FINE share. Each rank normalizes by its own batch, so keep that large."""

_base_ = ["runtime.py", "data.py"]

model = dict(
    type="SetPredictionDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[0.0, 0.0, 0.0],
        std=[255.0, 255.0, 255.0],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    neck=dict(type="HybridEncoder", out_channels=256, width=256, hidden=1024, by_rows=True),
    transformer=dict(
        type="DetrTransformer",
        hidden=1024,
        dropout=0.0,
        encoder_layers=0,
        decoder_layers=6,
        identical_layers=True,
        final_norm=False,
        num_queries=300,
        queries=dict(type="SelectedQueries"),
        positions=dict(type="RawBoxPositions"),
        self_attention=dict(type="QuerySelfAttention", xavier=False),
        attention=dict(type="DeformableAttention", levels=3, points=4, backend="auto"),
    ),
    bbox_head=dict(num_classes=80, coco_rows=False),
    denoising=dict(
        type="DenoisingQueries",
        contrastive=True,
        budget=100,
        label_noise=0.25,
        box_noise=1.0,
        indicator=False,
        padding=0.0,
        padding_row=True,
        logit_floor=1e-5,
        local_groups=True,
    ),
    test_cfg=dict(max_per_img=300),
)

_resize = dict(type="Resize", scale=(640, 640), keep_ratio=False, backend="pillow")
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="TorchvisionTransform", name="RandomPhotometricDistort", p=0.5),
    dict(type="TorchvisionTransform", name="RandomZoomOut", p=0.5),
    dict(type="TorchvisionTransform", name="RandomIoUCrop", prob=0.8),
    dict(type="RandomFlip", prob=0.5),
    _resize,
    dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1), keep_empty=False),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    _resize,
    dict(type="PackDetInputs"),
]
train_dataloader = dict(
    batch_sampler=None,
    collate_fn=dict(type="resizing_collate"),
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

default_hooks = dict(
    tuning=dict(grid=32, compile_from=30_000),
    averaging=dict(type="EMAHook", ema_type="WarmAverage", momentum=1e-4),
    closing=dict(type="ClosingEpochsHook"),
)
optim_wrapper = dict(clip_grad=dict(max_norm=0.1), paramwise_cfg=dict(norm_decay_mult=0.0))
train_cfg = dict(type="EpochBasedTrainLoop", val_interval=1)
# As the authors advise, fine-tuning keeps their augmentation and scales their rates to its batch.
fine_tuning = dict(replaces=[], lr=None, warm_up=False)
fine_tuning_batch = 8
short_run = dict(lr=4e-4)
