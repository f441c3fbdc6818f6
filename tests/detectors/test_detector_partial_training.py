"""Training with a frozen backbone, or with only some of the query groups."""

import pytest
import torch
from torch.testing import assert_close

from detr_plugins.errors import InputError
from detr_plugins.heads.spec import infer_head_spec

from ..support.models import build_with_overrides, compute_losses, make_batch, perturb_weights


def test_limited_groups_give_the_losses_of_a_model_with_that_many():
    limited = perturb_weights(build_with_overrides("rf_detr_nano", {"train_cfg.query_groups": 2}))
    smaller = build_with_overrides(
        "rf_detr_nano", {"transformer.queries.groups": 2, "bbox_head.groups": 2}
    )
    state = {key: limited.state_dict()[key] for key in smaller.state_dict()}
    state["transformer.queries.table"] = state["transformer.queries.table"][:, :2]
    smaller.load_state_dict(state)
    assert_close(compute_losses(limited, make_batch()), compute_losses(smaller, make_batch()))


@pytest.mark.parametrize("name", ["rf_detr_nano", "rf_detr_seg_nano"])
@pytest.mark.parametrize("class_count", [3, 5])
def test_exactly_the_trainable_parameters_get_gradients(name, class_count):
    """DDP fails on a trainable parameter that gets none. Other classes rebuild the head."""
    settings = {"train_cfg.query_groups": 1, "train_cfg.freeze_backbone": True}
    model = build_with_overrides(name, settings)
    state = build_with_overrides(name, {"bbox_head.num_classes": class_count}).state_dict()
    stored_model = {"bbox_head": {"num_classes": class_count}}
    model.apply_head_spec(infer_head_spec(state, stored_model, None, "sigmoid", ("table",)))
    assert model.bbox_head.num_logits == class_count
    model.parse_losses(compute_losses(model, make_batch()))[0].backward()
    for key, parameter in model.named_parameters():
        assert parameter.requires_grad == (parameter.grad is not None), key
    assert all(parameter.grad is None for parameter in model.backbone.parameters())


def test_frozen_backbone_keeps_its_batch_norm_statistics():
    model = build_with_overrides("dfine_s", {"train_cfg.freeze_backbone": True}).train()
    initial_state = {key: value.clone() for key, value in model.state_dict().items()}
    compute_losses(model, make_batch())
    changed_modules = {
        key.split(".")[0]
        for key, value in model.state_dict().items()
        if not torch.equal(value, initial_state[key])
    }
    assert "neck" in changed_modules
    assert "backbone" not in changed_modules


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [("detr_r50", 2, "needs GroupedQueries"), ("rf_detr_nano", 0, "query_groups")],
)
def test_invalid_query_groups_are_rejected(name, count, message):
    with pytest.raises(InputError, match=message):
        build_with_overrides(name, {"train_cfg.query_groups": count})
