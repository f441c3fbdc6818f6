_base_ = "rtdetr_v2_r18.py"
based_on = "rtdetr_v2_r34"

model = dict(
    backbone=dict(depth=34, init_cfg=dict(checkpoint="timm/resnet34d.ra2_in1k")),
    transformer=dict(decoder_layers=4),
)
train_dataloader = dict(collate_fn=dict(type="resizing_collate"))
# The longest key that is in a parameter's name decides, so the norms' are longer than "backbone".
_norms = [
    f"{norm}.{part}" for norm in (".bn1", ".bn2", "downsample.2") for part in ("weight", "bias")
]
_norms += [f"backbone.stem.{place}." for place in (1, 4, 7)]
optim_wrapper = dict(
    paramwise_cfg=dict(
        bias_decay_mult=0.0,
        custom_keys={
            "backbone": dict(lr_mult=0.5),
            **{key: dict(lr_mult=0.5, decay_mult=0.0) for key in _norms},
        },
    )
)
