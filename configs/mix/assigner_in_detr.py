_base_ = "mmdet::detr/detr_r50_8xb2-150e_coco.py"
custom_imports = dict(imports=["detr_plugins"])

model = dict(train_cfg=dict(assigner=dict(type="BatchedHungarianAssigner")))
