# The head is docs/examples/cell_head.py; run from the checkout, with PYTHONPATH=.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["detr_plugins", "docs.examples.cell_head"])

model = dict(
    type="SingleStageDetector",
    bbox_head=dict(
        _delete_=True, type="CellHead", num_classes=80, loss=dict(type="SetPredictionLoss")
    ),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=1e-4))
