_base_ = "_base_/rf_detr.py"
based_on = "rf_detr_nano"

model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(patch_size=16, windows=2, grid=24),
    transformer=dict(decoder_layers=2),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[-2].scale, test_pipeline[-2].scale = (544, 544), (384, 384)
train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline), collate_fn=dict(factors=(224 / 544, 1))
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
