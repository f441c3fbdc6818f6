_base_ = "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py"
custom_imports = dict(imports=["detr_plugins"])

custom_hooks = [dict(type="AccelerateHook", bf16=True)]
