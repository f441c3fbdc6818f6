_base_ = "mask_rcnn_dpt_tiny.py"

_base_.train_dataloader.dataset.pipeline[2].scales = [(1333, side) for side in range(640, 801, 32)]
_base_.param_scheduler[1].milestones = [28, 34]
train_cfg = dict(max_epochs=36)
