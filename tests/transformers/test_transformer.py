import pytest
import torch
from torch.testing import assert_close

from detr_plugins import pack_targets
from detr_plugins.acceleration.attention_backends import list_attention_shapes
from detr_plugins.errors import InputError
from detr_plugins.families import FAMILIES
from detr_plugins.matching.prediction_sets import QueryLayout

from ..support.models import build_tiny_model, build_with_overrides, make_batch


@pytest.mark.parametrize("name", [family.example_config for family in FAMILIES])
def test_backend_applies_to_every_deformable_attention_or_is_rejected(name):
    overrides = {"transformer.backend": "reference"}
    if not list_attention_shapes(build_with_overrides(name)):
        with pytest.raises(InputError, match="no deformable attention"):
            build_with_overrides(name, overrides)
    else:
        shapes = list_attention_shapes(build_with_overrides(name, overrides))
        assert {shape.backend for shape in shapes} == {"reference"}


@pytest.mark.parametrize("with_denoising", [False, True])
@torch.no_grad()
def test_query_groups_are_decoded_independently(with_denoising):
    model = build_tiny_model("dn_detr_r50").train()
    batch = make_batch()
    images = model.data_preprocessor(batch)["inputs"]
    targets = pack_targets(batch["data_samples"]) if with_denoising else None

    def compute_logits(transform_queries):
        def replace_queries(module, inputs, output):
            return transform_queries(output[0]), None

        with model.transformer.queries.register_forward_hook(replace_queries):
            return model.forward_network(images, None, targets).logits

    def split_into_groups(queries):
        return queries._replace(layout=QueryLayout(groups=3))

    def select_last_group(queries):
        return queries._replace(content=queries.content[:, 8:], anchors=queries.anchors[:, 8:])

    actual = compute_logits(split_into_groups)[:, :, 8:]
    assert_close(actual, compute_logits(select_last_group), atol=1e-4, rtol=0)
