_base_ = "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py"
custom_imports = dict(imports=["detr_plugins"])

custom_hooks = [dict(type="AccelerateHook", bf16=True)]
