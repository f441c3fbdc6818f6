_base_ = "rf_detr.py"

_at_points = dict(weight=5.0, cells_per_point=16, at_edges="border", nearest_targets=True)
model = dict(
    transformer=dict(pixel_decoder=dict(type="EnlargedMemory", scale=3)),  # from stride 12 to 4
    bbox_head=dict(type="GroupedMaskHead"),
    loss=dict(
        _delete_=True,
        terms=[
            dict(type="IoUAwareTerm"),
            dict(type="L1Term"),
            dict(type="GIoUTerm"),
            dict(type="SampledMaskTerm", **_at_points),
        ],
        assigner=dict(
            match_costs=[
                dict(type="FocalLossCost", weight=2.0),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0, iou_mode="giou"),
                dict(type="SampledMaskCost", **_at_points),
            ]
        ),
    ),
)
train_pipeline = _base_.train_pipeline
train_pipeline[1].with_mask = True
val_evaluator = dict(metric=["bbox", "segm"])
test_evaluator = val_evaluator
