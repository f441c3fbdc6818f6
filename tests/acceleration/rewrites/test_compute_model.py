import pytest
import torch

from detr_plugins.acceleration.rewrites.compute_model import ComputeModel
from detr_plugins.ops.precision import autocast

from ...support.models import build_tiny_model, compute_losses, make_batch


@pytest.mark.parametrize("name", ["deformable_detr_r50", "deformable_detr_dpt_tiny"])
def test_backward_pass_reaches_no_gradient_accumulator_of_the_master_model(name):
    """DDP creates those on the default stream, which would invalidate a graph capture."""
    model = build_tiny_model(name).train()
    compute_model = ComputeModel(model, torch.bfloat16)
    with autocast(torch.device("cpu"), torch.bfloat16):
        loss = sum(compute_losses(compute_model.model, make_batch()).values())
    frontier = {loss.grad_fn}
    visited = set()
    while frontier:
        visited |= frontier
        frontier = {edge for node in frontier for edge, _ in node.next_functions if edge} - visited
    leaf_ids = {id(node.variable) for node in visited if hasattr(node, "variable")}
    assert len(leaf_ids) == sum(parameter.requires_grad for parameter in model.parameters())
    assert not leaf_ids & set(map(id, model.parameters()))
