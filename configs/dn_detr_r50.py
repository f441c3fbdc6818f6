_base_ = "dab_detr_r50.py"
based_on = "dn_detr_r50"

model = dict(
    transformer=dict(queries=dict(shared_content=True)),
    denoising=dict(type="DenoisingQueries", groups=5, label_noise=0.2, box_noise=0.4),
)
