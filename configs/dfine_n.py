_base_ = "dfine_s.py"
based_on = "dfine_n"

model = dict(
    backbone=dict(out_indices=(2, 3)),
    neck=dict(
        in_channels=[512, 1024], out_channels=128, width=128, hidden=512, block_width=21, depth=2
    ),
    transformer=dict(width=128, hidden=512, attention=dict(levels=2, points=[6, 6])),
)
train_dataloader = dict(batch_size=128, collate_fn=dict(_delete_=True, type="pseudo_collate"))
auto_scale_lr = dict(base_batch_size=128)
optim_wrapper = dict(optimizer=dict(lr=8e-4))
train_cfg = dict(max_epochs=160)
default_hooks = dict(closing=dict(start=148 / 160))
