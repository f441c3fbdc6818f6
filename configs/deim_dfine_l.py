_base_ = ["dfine_l.py", "_base_/deim.py"]
based_on = "deim_dfine_l"

model, train_pipeline = _base_.deim.model, _base_.deim.pipeline
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
optim_wrapper = dict(optimizer=dict(lr=5e-4))
param_scheduler = [
    dict(type="QuadraticWarmupLR", by_epoch=False, end=2000),
    dict(type="CosineAnnealingLR", begin=29, end=50, eta_min_ratio=0.5, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=58)
default_hooks = dict(closing=dict(opening=4 / 58, mixing_until=29 / 58, start=50 / 58))
