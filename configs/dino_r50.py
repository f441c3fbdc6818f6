_base_ = "_base_/detector_r50.py"
based_on = "dino_r50"

model = dict(
    backbone=dict(out_indices=(1, 2, 3)),
    neck=dict(in_channels=[512, 1024, 2048], num_outs=4, norm_cfg=dict(type="GN", num_groups=32)),
    transformer=dict(
        type="DeformableTransformer",
        backend="auto",
        hidden=2048,
        dropout=0.0,
        final_norm=True,
        num_queries=900,
        queries=dict(type="MixedQueries"),
        positions=dict(type="BoxPositions"),
        refinement=dict(type="BoxRefinement", look_forward_twice=True, logit_floor=1e-3),
    ),
    bbox_head=dict(shared=False),
    denoising=dict(
        type="DenoisingQueries",
        contrastive=True,
        budget=100,
        label_noise=0.25,
        box_noise=1.0,
        indicator=False,
    ),
    loss=dict(class_weight=1.0),
    test_cfg=dict(max_per_img=300),
)
train_cfg = dict(max_epochs=12)
param_scheduler = [dict(type="MultiStepLR", milestones=[11])]
