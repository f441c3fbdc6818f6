_base_ = "retinanet_dpt_tiny.py"
based_on = "retinanet_dpt_tiny_3x"

_base_.train_pipeline[2].scales = [(1333, side) for side in range(640, 801, 32)]
train_dataloader = dict(dataset=dict(pipeline=_base_.train_pipeline))
fine_tuning = dict(replaces=[_base_.train_pipeline[2]])
_base_.param_scheduler[1].milestones = [28, 34]
train_cfg = dict(max_epochs=36)
