"""Mask DINO against the authors' outputs, in fp64."""

import numpy as np
import pycocotools.mask
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from detr_plugins import load_detector, load_weights
from detr_plugins.acceleration.synthetic_batches import make_ellipse_masks, make_synthetic_sample
from detr_plugins.checkpoints.config_inference import identify_config
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.structures.detections import OutputOptions

from ..support import golden
from ..support.models import build_tiny_model, count_parameters, make_batch

CASE = "mask_dino_r50"


@pytest.fixture(scope="module")
def model():
    detector = load_detector(CASE).double()
    checkpoint = Checkpoint(CASE, None, golden.make_weights(CASE), {})
    assert identify_config(checkpoint) == CASE
    load_weights(detector, checkpoint, exact=True)
    return detector


@pytest.fixture(scope="module")
def expected():
    return golden.load_expected(CASE)


def make_samples():
    samples = []
    for size, labels, boxes, original_size in zip(
        golden.SIZES, golden.LABELS, golden.BOXES, golden.ORIGINAL_SIZES, strict=True
    ):
        boxes = torch.tensor(boxes, dtype=torch.float64)
        sample = make_synthetic_sample(size, [min(label, 79) for label in labels], boxes)
        sample.gt_instances.masks = make_ellipse_masks(size, boxes)
        scale_factor = size[1] / original_size[1], size[0] / original_size[0]
        sample.set_metainfo({"scale_factor": scale_factor, "pad_shape": golden.SIZES[0]})
        samples.append(sample)
    return samples


def assert_close_fp64(actual, expected):
    assert_close(actual, expected.to(actual), atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "expected_count"), [(CASE, 52_058_004), (f"{CASE}_panoptic", 52_085_193)]
)
def test_parameter_counts_match_official_models(name, expected_count):
    detector = load_detector(name)
    frozen_norms = [module for module in detector.modules() if isinstance(module, nn.BatchNorm2d)]
    assert count_parameters(detector) - sum(map(count_parameters, frozen_norms)) == expected_count
    trainable_parameters = [
        parameter for parameter in detector.parameters() if parameter.requires_grad
    ]
    assert sum(parameter.numel() for parameter in trainable_parameters) == expected_count


@pytest.mark.slow
@torch.no_grad()
def test_outputs_match_golden_values(model, expected):
    output = model.eval()(golden.make_images(), make_samples(), mode="tensor")
    memory = output.decoded.memory
    assert_close_fp64(memory.reverse_levels().features[..., ::64], expected["memory"])
    assert_close_fp64(memory.pixels[:, ::64, ::4, ::4], expected["pixel_features"])
    proposals = output.decoded.proposals
    assert_close_fp64(proposals.logits[..., ::40], expected["enc_logits"])
    assert_close_fp64(proposals.boxes, expected["enc_boxes"])
    (proposal_masks,) = proposals.ensure_layer_axis().masks.compute_layer_logits()
    assert_close_fp64(proposal_masks.mean((2, 3)), expected["enc_mask_means"])

    # The authors' boxes are relative to the padded input, and the detector's to the image.
    valid_ratios = torch.tensor([[1, 1], [203 / 256, 150 / 192]], dtype=torch.float64).repeat(1, 2)
    boxes = output.boxes * valid_ratios[:, None]
    assert_close_fp64(boxes[0], expected["anchors"])
    assert_close_fp64(boxes[1:-1, :, ::10], expected["aux_boxes"])
    assert_close_fp64(boxes[-1], expected["pred_boxes"])
    assert_close_fp64(output.logits[-1, ..., ::10], expected["pred_logits"])
    masks = output.main.masks.compute_logits(torch.arange(300).expand(2, -1))
    assert_close_fp64(masks.mean((2, 3)), expected["mask_means"])
    assert_close_fp64(masks[:, ::75, ::2, ::2], expected["pred_masks"])


@pytest.mark.slow
@torch.no_grad()
def test_instances_match_golden_values(model, expected):
    def make_sorted_table(scores, labels, areas, boxes):
        table = torch.cat([torch.stack([scores, labels, areas], 1), boxes], 1).double()
        return table[np.lexsort(table.round(decimals=6).numpy().T)]

    for index, sample in enumerate(model.eval().predict(golden.make_images(), make_samples())):
        instances = sample.pred_instances
        assert instances.masks.shape == (100, *golden.ORIGINAL_SIZES[index])
        assert instances.scores.diff().max() <= 0
        areas = instances.masks.sum((1, 2))
        actual_table = make_sorted_table(
            instances.scores, instances.labels, areas, instances.bboxes
        )
        columns = (expected[f"det_{key}"][index] for key in ("scores", "labels", "areas", "boxes"))
        assert_close_fp64(actual_table, make_sorted_table(*columns))


@pytest.mark.slow
def test_matches_losses_and_gradients_equal_golden_values(model, expected, monkeypatch):
    criterion = model.criterion
    *other_terms, mask_term = criterion.terms
    solve = criterion.assigner.solve
    compute_mask_components = mask_term.compute_components
    recorded_matches = []
    recorded_losses = []

    def apply_golden_noise(targets, is_negative):
        """Put the golden file's 33 groups of 3 + 2 targets into each image's 100 slots."""
        labels = torch.zeros_like(targets.labels)
        boxes = targets.boxes.clone()
        for tensor, values in ((labels, expected["dn_labels"]), (boxes, expected["dn_boxes"])):
            groups = tensor[:, :99].unflatten(1, (33, 3))
            groups[0] = values[:, :3]
            groups[1, :, :2] = values[:, 3:]
        return labels, boxes

    def solve_and_record(costs, target_counts):
        recorded_matches.append(solve(costs, target_counts))
        return recorded_matches[0]

    def compute_and_record_losses(pairs):
        mask_losses = compute_mask_components(pairs)
        other_losses = torch.stack([term(pairs) for term in other_terms], 1)
        recorded_losses.append(torch.cat([other_losses, mask_losses], 1))
        return mask_losses

    for component in (mask_term, criterion.assigner.match_costs[-1]):
        monkeypatch.setattr(component, "sample_points", golden.sample_mask_points)
    monkeypatch.setattr(model.denoising.noise, "forward", apply_golden_noise)
    monkeypatch.setattr(criterion.assigner, "solve", solve_and_record)
    monkeypatch.setattr(mask_term, "compute_components", compute_and_record_losses)
    total_loss = sum(model.train()(golden.make_images(), make_samples(), mode="loss").values())

    matches = recorded_matches[0].roll(1, 0)  # The golden file has the proposals first.
    assert matches.flatten(1)[:, :5].tolist() == expected["matched_query"].tolist()
    decoder_losses, encoder_losses, denoising_losses = recorded_losses
    assert_close_fp64(torch.cat([encoder_losses, decoder_losses]), expected["losses"])
    assert_close_fp64(denoising_losses, expected["dn_losses"])
    assert_close_fp64(total_loss, expected["total_loss"].view(()))
    parameter_names = [
        "backbone.conv1.weight",
        "transformer.level_embedding",
        "transformer.queries.proposer.projection.weight",
        "denoising.labels",
        "transformer.decoder.0.feed_forward.branch.expand.weight",
        "bbox_head.regressors.0.layers.2.weight",
        "bbox_head.mask_embedding.layers.0.weight",
    ]
    gradients = torch.autograd.grad(total_loss, list(map(model.get_parameter, parameter_names)))
    gradient_norms = torch.stack([gradient.norm() for gradient in gradients])
    assert_close_fp64(gradient_norms, expected["grad_norms"])


@torch.no_grad()
def test_rle_masks_are_computed_only_from_the_minimum_score():
    detector = build_tiny_model(CASE).eval()
    batch = make_batch([(64, 90)], [0])
    all_instances = detector.test_step(batch)[0].pred_instances
    min_score = float(all_instances.scores[5])
    options = OutputOptions(min_score, use_rle=True)
    instances = detector.test_step(batch, options)[0].pred_instances
    assert 6 <= len(instances) < len(all_instances)
    assert instances.scores[:6].equal(all_instances.scores[:6])
    assert all_instances.masks[:6].any()
    decoded_masks = pycocotools.mask.decode(instances.masks[:6]).transpose(2, 0, 1)
    assert (decoded_masks == all_instances.masks[:6].numpy()).all()
