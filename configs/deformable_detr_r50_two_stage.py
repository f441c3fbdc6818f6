_base_ = "deformable_detr_r50_refine.py"
based_on = "deformable_detr_r50_two_stage"

model = dict(transformer=dict(queries=dict(type="ProposalQueries")), bbox_head=dict(size_bias=0.0))
