custom_imports = dict(imports=["detr_plugins"])
default_scope = "mmdet"
runner_type = "DetectionJob"

data_root = "data/coco"  # A directory in COCO, YOLO, Pascal VOC or LabelMe format
classes = None  # by default, those of the training annotations
tuned = True  # False gives the eager step, in fp32 unless a precision is named
precision = "auto"  # or fp32, bf16, fp16
validation_loss = False
load_from = None
resume = False

default_hooks = dict(
    timer=dict(type="IterTimerHook"),
    logger=dict(type="LoggerHook", interval=50),
    param_scheduler=dict(type="ParamSchedulerHook"),
    checkpoint=dict(
        type="SafeCheckpointHook",
        interval=1,
        max_keep_ckpts=3,
        save_best="auto",
        greater_keys=["mAP", "PQ"],
    ),
    sampler_seed=dict(type="DistSamplerSeedHook"),
    visualization=dict(type="DetVisualizationHook"),
    tuning=dict(type="TuningHook"),
    grouping=dict(type="ShapeGroupingHook"),
    non_finite=dict(type="NonFiniteHook"),
    validation_loss=dict(type="ValidationLossHook"),
    report=dict(type="ReportHook"),
)
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
visualizer = dict(
    type="DetLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
log_level = "INFO"

val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="GuardedOptimWrapper",
    constructor="MergedGroupsConstructor",
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=1e-4),
)
