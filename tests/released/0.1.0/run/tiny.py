_choice = dict(resize_type='ShortSideResize', type='RandomChoiceResize')
_crop = [
    dict(
        resize_type='ShortSideResize',
        scales=[
            (
                4200,
                400,
            ),
            (
                4200,
                500,
            ),
            (
                4200,
                600,
            ),
        ],
        type='RandomChoiceResize'),
    dict(
        allow_negative_crop=True,
        crop_size=(
            384,
            600,
        ),
        crop_type='absolute_range',
        type='RandomCrop'),
]
_load = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
]
_pack = dict(type='PackDetInputs')
_resize = dict(
    keep_ratio=True,
    resize_type='ShortSideResize',
    scale=(
        128,
        128,
    ),
    scales=[
        (
            1333,
            480,
        ),
        (
            1333,
            512,
        ),
        (
            1333,
            544,
        ),
        (
            1333,
            576,
        ),
        (
            1333,
            608,
        ),
        (
            1333,
            640,
        ),
        (
            1333,
            672,
        ),
        (
            1333,
            704,
        ),
        (
            1333,
            736,
        ),
        (
            1333,
            768,
        ),
        (
            1333,
            800,
        ),
    ],
    type='Resize')
auto_scale_lr = dict(base_batch_size=2, enable=False)
classes = [
    'square',
    'triangle',
    'disc',
]
custom_imports = dict(imports=[
    'detr_plugins',
])
data_root = 'shapes/annotations/instances_train.json'
default_hooks = dict(
    averaging=dict(ema_type='WarmAverage', type='EMAHook'),
    checkpoint=dict(
        greater_keys=[
            'mAP',
            'PQ',
        ],
        interval=1,
        max_keep_ckpts=1,
        save_best='auto',
        type='SafeCheckpointHook'),
    logger=dict(interval=1, type='LoggerHook'),
    non_finite=dict(type='NonFiniteHook'),
    param_scheduler=dict(type='ParamSchedulerHook'),
    report=dict(type='ReportHook'),
    sampler_seed=dict(type='DistSamplerSeedHook'),
    timer=dict(type='IterTimerHook'),
    tuning=dict(type='TuningHook'),
    validation_loss=dict(type='ValidationLossHook'),
    visualization=dict(type='DetVisualizationHook'))
default_scope = 'mmdet'
env_cfg = dict(
    cudnn_benchmark=False,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
load_from = 'best.pth'
log_level = 'INFO'
log_processor = dict(by_epoch=True, type='LogProcessor', window_size=1)
model = dict(
    backbone=dict(
        base_channels=2,
        depth=18,
        dilations=(
            1,
            1,
            1,
        ),
        frozen_stages=-1,
        init_cfg=None,
        norm_cfg=dict(requires_grad=False, type='BN'),
        norm_eval=True,
        num_stages=3,
        out_indices=(
            1,
            2,
        ),
        stem_channels=8,
        strides=(
            1,
            2,
            2,
        ),
        type='ResNet'),
    bbox_head=dict(
        num_classes=3, shared=False, size_bias=0.0, type='BoxClassHead'),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='DetDataPreprocessor'),
    neck=dict(
        act_cfg=None,
        bias=True,
        in_channels=[
            4,
            8,
        ],
        kernel_size=1,
        norm_cfg=dict(num_groups=2, type='GN'),
        num_outs=2,
        out_channels=16,
        type='ChannelMapper'),
    test_cfg=dict(max_per_img=10),
    transformer=dict(
        backend='auto',
        decoder_layers=2,
        dropout=0.0,
        encoder_layers=1,
        heads=2,
        hidden=32,
        levels=2,
        num_queries=10,
        points=2,
        queries=dict(type='ProposalQueries'),
        refinement=dict(type='BoxRefinement'),
        type='DeformableTransformer',
        width=16),
    type='SetPredictionDetector')
optim_wrapper = dict(
    clip_grad=dict(max_norm=0.1),
    constructor='MergedGroupsConstructor',
    optimizer=dict(lr=0.0001, type='AdamW', weight_decay=0.0001),
    paramwise_cfg=dict(
        custom_keys=dict({
            'backbone': dict(lr_mult=0.3),
            'bbox_head.classifiers': dict(lr_mult=10),
            'reference_points': dict(lr_mult=0.1),
            'sampling_offsets': dict(lr_mult=0.1)
        })),
    type='GuardedOptimWrapper')
param_scheduler = [
    dict(by_epoch=False, end=2, start_factor=0.1, type='LinearLR'),
    dict(
        convert_to_iter_based=True,
        end=4,
        eta_min_ratio=0.05,
        type='CosineAnnealingLR'),
]
randomness = dict(seed=0)
resume = False
runner_type = 'DetectionJob'
test_cfg = dict(type='TestLoop')
test_dataloader = dict(
    batch_size=8,
    dataset=dict(
        data_root='shapes/annotations/instances_train.json',
        metainfo=dict(
            classes=(
                'square',
                'triangle',
                'disc',
            ), ignored_classes=[]),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(keep_ratio=True, scale=(
                256,
                256,
            ), type='Resize'),
            dict(type='PackDetInputs'),
        ],
        test_mode=True,
        type='CocoFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = dict(type='DetectionMetric')
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(scale=(
        1333,
        800,
    ), type='ShortSideResize'),
    dict(type='PackDetInputs'),
]
train_cfg = dict(max_epochs=4, type='EpochBasedTrainLoop', val_interval=2)
train_dataloader = dict(
    batch_sampler=dict(type='AspectRatioBatchSampler'),
    batch_size=2,
    dataset=dict(
        data_root='shapes/annotations/instances_train.json',
        masks=False,
        metainfo=dict(
            classes=(
                'square',
                'triangle',
                'disc',
            ),
            ignored_classes=[],
            split_from=
            '28043ec623ede336420c07b0100488431d4e35774a9ff84ede424b05d228ebb4'
        ),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(prob=0.5, type='RandomFlip'),
            dict(
                transforms=[
                    [
                        dict(
                            resize_type='ShortSideResize',
                            scales=[
                                (
                                    179,
                                    179,
                                ),
                                (
                                    205,
                                    205,
                                ),
                                (
                                    230,
                                    230,
                                ),
                                (
                                    256,
                                    256,
                                ),
                            ],
                            type='RandomChoiceResize'),
                    ],
                    [
                        dict(
                            allow_negative_crop=True,
                            crop_size=(
                                0.6,
                                0.6,
                            ),
                            crop_type='relative_range',
                            type='RandomCrop'),
                        dict(
                            resize_type='ShortSideResize',
                            scales=[
                                (
                                    179,
                                    179,
                                ),
                                (
                                    205,
                                    205,
                                ),
                                (
                                    230,
                                    230,
                                ),
                                (
                                    256,
                                    256,
                                ),
                            ],
                            type='RandomChoiceResize'),
                    ],
                ],
                type='RandomChoice'),
            dict(type='PackDetInputs'),
        ],
        type='CocoFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=True, type='DefaultSampler'))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(prob=0.5, type='RandomFlip'),
    dict(
        transforms=[
            [
                dict(
                    resize_type='ShortSideResize',
                    scales=[
                        (
                            1333,
                            480,
                        ),
                        (
                            1333,
                            512,
                        ),
                        (
                            1333,
                            544,
                        ),
                        (
                            1333,
                            576,
                        ),
                        (
                            1333,
                            608,
                        ),
                        (
                            1333,
                            640,
                        ),
                        (
                            1333,
                            672,
                        ),
                        (
                            1333,
                            704,
                        ),
                        (
                            1333,
                            736,
                        ),
                        (
                            1333,
                            768,
                        ),
                        (
                            1333,
                            800,
                        ),
                    ],
                    type='RandomChoiceResize'),
            ],
            [
                dict(
                    resize_type='ShortSideResize',
                    scales=[
                        (
                            4200,
                            400,
                        ),
                        (
                            4200,
                            500,
                        ),
                        (
                            4200,
                            600,
                        ),
                    ],
                    type='RandomChoiceResize'),
                dict(
                    allow_negative_crop=True,
                    crop_size=(
                        384,
                        600,
                    ),
                    crop_type='absolute_range',
                    type='RandomCrop'),
                dict(
                    resize_type='ShortSideResize',
                    scales=[
                        (
                            1333,
                            480,
                        ),
                        (
                            1333,
                            512,
                        ),
                        (
                            1333,
                            544,
                        ),
                        (
                            1333,
                            576,
                        ),
                        (
                            1333,
                            608,
                        ),
                        (
                            1333,
                            640,
                        ),
                        (
                            1333,
                            672,
                        ),
                        (
                            1333,
                            704,
                        ),
                        (
                            1333,
                            736,
                        ),
                        (
                            1333,
                            768,
                        ),
                        (
                            1333,
                            800,
                        ),
                    ],
                    type='RandomChoiceResize'),
            ],
        ],
        type='RandomChoice'),
    dict(type='PackDetInputs'),
]
tuned = True
val_cfg = dict(type='ValLoop')
val_dataloader = dict(
    batch_size=8,
    dataset=dict(
        data_root='shapes/annotations/instances_train.json',
        masks=False,
        metainfo=dict(
            classes=(
                'square',
                'triangle',
                'disc',
            ), ignored_classes=[]),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(keep_ratio=True, scale=(
                256,
                256,
            ), type='Resize'),
            dict(type='PackDetInputs'),
        ],
        test_mode=True,
        type='CocoFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=False, type='DefaultSampler'))
val_evaluator = dict(type='DetectionMetric')
validation_loss = True
visualizer = dict(
    type='DetLocalVisualizer', vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = 'run'
