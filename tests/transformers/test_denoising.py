import pytest
import torch
from torch.testing import assert_close

from detr_plugins import pack_targets
from detr_plugins.ops.indexing import gather_rows
from detr_plugins.transformers.denoising import DenoisingQueries
from tools.toys import make_tiny_config

from ..support.models import build_model, compute_losses, make_batch, perturb_weights


def build_denoising_model(name):
    config = make_tiny_config(name)
    config.model.setdefault("denoising", {"type": "DenoisingQueries"})
    return perturb_weights(build_model(config)).train()


@pytest.mark.parametrize(
    "name", ["dino_r50", "dn_detr_r50", "deformable_detr_r50", "anchor_detr_r50"]
)
def test_denoising_queries_do_not_affect_matching_queries_or_other_groups(name):
    model = build_denoising_model(name)
    batch = make_batch(counts=(3, 2))
    images = model.data_preprocessor(batch)["inputs"]
    hook_outputs = []
    model.denoising.register_forward_hook(
        lambda module, inputs, output: hook_outputs.append(output)
    )
    actual = model.forward_network(images, None, pack_targets(batch["data_samples"], 5))
    expected = model.forward_network(images, None)
    assert_close(
        (actual.logits, actual.boxes), (expected.logits, expected.boxes), atol=1e-4, rtol=0
    )

    (noised_queries,) = hook_outputs
    matching_total = actual.logits.sum() + actual.boxes.sum()
    (gradient,) = torch.autograd.grad(matching_total, noised_queries.content, retain_graph=True)
    assert not gradient.any()
    is_in_group = noised_queries.group_indices == 1
    group_total = actual.sets["denoising"].logits[:, :, is_in_group].square().sum()
    (gradient,) = torch.autograd.grad(group_total, noised_queries.content)
    assert gradient.abs().sum((0, 2)).bool().equal(is_in_group)
    assert compute_losses(model, batch)["loss_denoising"] > 0


def test_dn_detr_noise_has_the_distribution_of_the_paper():
    denoising = DenoisingQueries(8, 1000)
    targets = pack_targets(make_batch(counts=(400, 100))["data_samples"], 500)
    noised_queries = denoising(targets)
    query_targets, class_loss_mask = noised_queries.denoising_targets
    is_valid = query_targets.valid
    assert is_valid.sum(1).tolist() == [2000, 500]
    assert class_loss_mask.equal(is_valid)
    expected_group_boxes = gather_rows(targets.boxes, torch.arange(400).expand(2, -1))
    assert query_targets.boxes[:, 400:800].equal(expected_group_boxes)

    target_boxes = query_targets.boxes[is_valid]
    offsets = (noised_queries.boxes[is_valid] - target_boxes) / target_boxes[:, 2:].repeat(1, 2)
    assert_close(offsets.amax(0), torch.tensor([0.2, 0.2, 0.4, 0.4]), atol=5e-3, rtol=0)
    assert_close(offsets.amin(0), -offsets.amax(0), atol=5e-3, rtol=0)
    target_embeddings = denoising.labels[query_targets.labels]
    has_noised_label = (noised_queries.content[..., :-1] != target_embeddings).any(-1)
    assert has_noised_label[is_valid].float().mean() == pytest.approx(0.2, abs=0.03)
    assert noised_queries.content[..., -1].equal(is_valid.float())
    assert (noised_queries.boxes[~is_valid] == 0.5).all()


@pytest.mark.parametrize("name", ["dino_r50", "dn_detr_r50"])
def test_batch_without_targets_has_zero_denoising_loss_and_all_gradients(name):
    model = build_denoising_model(name)
    losses = compute_losses(model, make_batch(counts=(0, 0)))
    sum(losses.values()).backward()
    assert losses["loss_denoising"] == 0
    assert all(
        parameter.grad is not None and parameter.grad.isfinite().all()
        for parameter in model.parameters()
        if parameter.requires_grad
    )
