_base_ = "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"
custom_imports = dict(imports=["detr_plugins"])

custom_hooks = [dict(type="AccelerateHook", bf16=True)]
