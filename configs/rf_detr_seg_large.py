_base_ = "_base_/rf_detr_seg.py"
based_on = "rf_detr_seg_large"

model = dict(
    data_preprocessor=dict(pad_size_divisor=24),
    backbone=dict(patch_size=12, windows=2, grid=42),
    transformer=dict(decoder_layers=5, num_queries=200),
    test_cfg=dict(max_per_img=200),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[-2].scale, test_pipeline[-2].scale = (624, 624), (504, 504)
train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline), collate_fn=dict(factors=(384 / 624, 1))
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
