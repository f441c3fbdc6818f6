_base_ = ["dfine_n.py", "_base_/deim.py"]
based_on = "deim_dfine_n"

model, train_pipeline = _base_.deim.model, _base_.deim.pipeline
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
optim_wrapper = dict(optimizer=dict(lr=8e-4))
param_scheduler = [dict(type="QuadraticWarmupLR", by_epoch=False, end=2000)]
train_cfg = dict(max_epochs=160)
default_hooks = dict(closing=dict(opening=4 / 160, mixing_until=78 / 160, start=148 / 160))
