_base_ = "deformable_detr_r50.py"
based_on = "deformable_detr_r50_refine"

model = dict(transformer=dict(refinement=dict(type="BoxRefinement")), bbox_head=dict(shared=False))
