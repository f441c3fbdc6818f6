_base_ = "../../configs/deformable_detr_r50_refine.py"
custom_imports = dict(imports=["detr_plugins", "docs.examples.grid_queries"])

model = dict(
    transformer=dict(queries=dict(type="GridQueries"), num_queries=289),
    denoising=dict(type="DenoisingQueries"),
)
