_base_ = ["dfine_s.py", "_base_/deim.py"]
based_on = "deim_dfine_s"

model, train_pipeline = _base_.deim.model, _base_.deim.pipeline
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
optim_wrapper = dict(optimizer=dict(lr=4e-4))
param_scheduler = [
    dict(type="QuadraticWarmupLR", by_epoch=False, end=2000),
    dict(
        type="CosineAnnealingLR", begin=64, end=120, eta_min_ratio=0.5, convert_to_iter_based=True
    ),
]
train_cfg = dict(max_epochs=132)
default_hooks = dict(closing=dict(opening=4 / 132, mixing_until=64 / 132, start=120 / 132))
