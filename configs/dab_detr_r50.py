_base_ = "detr_r50.py"
based_on = "dab_detr_r50"

model = dict(
    transformer=dict(
        dropout=0.0,
        activation="prelu",
        logit_floor=1e-3,
        num_queries=300,
        queries=dict(type="BoxQueries"),
        positions=dict(type="ModulatedPositions"),
        self_attention=dict(type="ConditionalSelfAttention"),
        cross_attention=dict(type="ConditionalCrossAttention"),
        first_cross_attention=dict(with_position=True),
        refinement=dict(type="BoxRefinement", look_forward_twice=True, logit_floor=1e-3),
    ),
    bbox_head=dict(scoring="sigmoid", size_bias=0.0),
    loss=dict(class_weight=1.0),
    test_cfg=dict(max_per_img=300),
)
train_cfg = dict(max_epochs=50)
param_scheduler = [dict(type="MultiStepLR", milestones=[40])]
auto_scale_lr = dict(base_batch_size=16)
