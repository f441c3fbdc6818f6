_base_ = "_base_/detector_r50.py"
based_on = "mask_dino_r50"

model = dict(
    padding_is_image=True,
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(out_indices=(0, 1, 2, 3), frozen_stages=-1),
    neck=dict(in_channels=[512, 1024, 2048], num_outs=4, norm_cfg=dict(type="GN", num_groups=32)),
    transformer=dict(
        type="DeformableTransformer",
        backend="auto",
        hidden=2048,
        dropout=0.0,
        decoder_layers=9,
        num_queries=300,
        pixel_decoder=dict(type="LateralPixelDecoder", lateral_channels=256),
        queries=dict(type="SelectedQueries", from_masks=True),
        positions=dict(type="BoxPositions", temperature=10000),
        refinement=dict(type="BoxRefinement", look_forward_twice=True),
    ),
    bbox_head=dict(type="InstanceHead", coco_rows=False, prior=None),
    denoising=dict(
        type="DenoisingQueries",
        budget=100,
        groups_if_crowded=0,
        indicator=False,
        padding=0.5,
        logit_floor=1e-5,
        local_groups=True,
    ),
    loss=dict(
        terms=[
            dict(type="FocalTerm", weight=4.0),
            dict(type="L1Term", weight=5.0),
            dict(type="GIoUTerm", weight=2.0, epsilon=1e-6),
            dict(type="SampledMaskTerm", weight=5.0),
        ],
        assigner=dict(
            match_costs=[
                dict(type="FocalLossCost", weight=4.0),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0, iou_mode="giou"),
                dict(type="SampledMaskCost", weight=5.0),
            ]
        ),
    ),
)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="LargeScaleJitter", scale=(1024, 1024)),
    dict(type="PackDetInputs"),
]
fine_tuning = dict(replaces=[train_pipeline[3]])
train_dataloader = dict(
    batch_sampler=None, dataset=dict(pipeline=train_pipeline, filter_cfg=dict(filter_empty_gt=True))
)
val_evaluator = dict(metric=["bbox", "segm"])
test_evaluator = val_evaluator
optim_wrapper = dict(
    optimizer=dict(weight_decay=0.05),
    clip_grad=dict(max_norm=0.01),
    paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys=dict(denoising=dict(decay_mult=0.0))),
)
param_scheduler = [dict(type="MultiStepLR", milestones=[44, 48])]
