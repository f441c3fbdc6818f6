_base_ = "_base_/rf_detr_seg.py"
based_on = "rf_detr_seg_nano"

model = dict(
    data_preprocessor=dict(pad_size_divisor=12),
    backbone=dict(patch_size=12, windows=1, grid=26),
    transformer=dict(decoder_layers=4, num_queries=100),
    test_cfg=dict(max_per_img=100),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[-2].scale, test_pipeline[-2].scale = (372, 372), (312, 312)
train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline), collate_fn=dict(factors=(252 / 372, 1))
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
