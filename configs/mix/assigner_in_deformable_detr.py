_base_ = "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py"
custom_imports = dict(imports=["detr_plugins"])

model = dict(train_cfg=dict(assigner=dict(type="BatchedHungarianAssigner")))
