_base_ = "_base_/rf_detr.py"
based_on = "rf_detr_large"

model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(patch_size=16, windows=2, grid=44),
    transformer=dict(decoder_layers=4),
)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[-2].scale, test_pipeline[-2].scale = (864, 864), (704, 704)
train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline), collate_fn=dict(factors=(544 / 864, 1))
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
