_base_ = "_base_/real_time.py"
based_on = "dfine_l"

model = dict(
    backbone=dict(
        type="HGNetV2",
        arch="b4",
        frozen=True,
        init_cfg=dict(type="PublishedWeights", checkpoint="timm/hgnetv2_b4.ssld_stage1_in22k_in1k"),
    ),
    neck=dict(style="dfine", in_channels=[512, 1024, 2048], block_width=128, depth=3),
    transformer=dict(
        positions=dict(limit=10.0),
        attention=dict(points=[3, 6, 3], projections=False),
        decoder_layer=dict(type="GatedDecoderLayer"),
        refinement=dict(type="DistributionRefinement"),
    ),
    bbox_head=dict(type="DistributionHead"),
    denoising=dict(mirrored=True),
    loss=dict(
        terms=[dict(type="VarifocalTerm")],
        pooled_terms=[
            dict(type="L1Term"),
            dict(type="GIoUTerm"),
            dict(type="EdgeTerm"),
            dict(type="DistillationTerm"),
        ],
    ),
)
train_dataloader = dict(batch_size=32, collate_fn=dict(unchanged_weight=4))
auto_scale_lr = dict(enable=False, base_batch_size=32)
optim_wrapper = dict(
    optimizer=dict(lr=2.5e-4, weight_decay=1.25e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.05))),
)
param_scheduler = [dict(type="LinearLR", start_factor=0.002, by_epoch=False, end=500)]
train_cfg = dict(max_epochs=80)
default_hooks = dict(averaging=dict(warm_up=1000), closing=dict(start=72 / 80, from_best=True))
