"""DETR, Deformable DETR, Anchor DETR and DN-DETR against the authors' outputs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from detr_plugins import load_weights, pack_targets
from detr_plugins.acceleration.synthetic_batches import make_ellipse_masks
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.detectors.masks import get_mask_buffer_shape, get_sample_masks, pack_masks
from detr_plugins.matching.schemes import Pairs

from ..support import golden
from ..support.models import build_model, count_parameters

CASES = {  # By golden file: the config, and the authors' parameter count.
    "detr_r50": ("detr_r50", 41_524_768),
    "detr_r50_dc5": ("detr_r50_dc5", 41_524_768),
    "detr_r50_panoptic": ("detr_r50_panoptic", 42_899_288),
    "deformable_single_scale": ("deformable_detr_r50_single_scale", 34_066_593),
    "deformable_plain": ("deformable_detr_r50", 40_069_665),
    "deformable_refine": ("deformable_detr_r50_refine", 40_849_660),
    "deformable_two_stage": ("deformable_detr_r50_two_stage", 41_181_529),
    "anchor_detr_r50": ("anchor_detr_r50", None),
    "dn_detr_r50": ("dn_detr_r50", None),
}


def load_golden_model(case, dtype):
    config_name, _ = CASES[case]
    config = load_config(config_name)
    config.model = strip_weight_initialization(config.model)
    model = build_model(config).to(dtype).eval()
    load_weights(model, Checkpoint(case, None, golden.make_weights(case), {}), exact=True)
    return model


def assert_within_tolerance(actual, expected, tolerance=1e-5):
    assert_close(actual.double(), expected.double(), atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_outputs_matches_and_losses_equal_golden_values(case):
    model = load_golden_model(case, torch.float64)
    expected = golden.load_expected(case)
    _, expected_parameter_count = CASES[case]
    if expected_parameter_count is not None:  # The authors' frozen norms have no parameters.
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        assert (
            count_parameters(model) - sum(map(count_parameters, norms)) == expected_parameter_count
        )

    images = golden.make_images()
    samples = golden.make_samples(model.bbox_head.rows.tolist())
    output = model(images, samples, mode="tensor")
    memory = output.decoded.memory
    features = memory.features.masked_fill(memory.padding[..., None], 0)
    assert_within_tolerance(features[..., ::32], expected["memory"])
    logit_stride = 1 if expected["pred_logits"].shape[-1] == output.logits.shape[-1] else 10
    assert_within_tolerance(output.logits[-1, ..., ::logit_stride], expected["pred_logits"])
    assert_within_tolerance(output.boxes[-1], expected["pred_boxes"])
    assert_within_tolerance(output.boxes[:-1], expected["aux_boxes"])

    image_sizes = torch.tensor(golden.SIZES)
    _, targets, costs = model.compute_matching_costs(images, image_sizes, pack_targets(samples))
    matches = model.criterion.assigner.solve(costs, torch.tensor([3, 2]))
    assert matches[:6, targets.valid].tolist() == expected["matched_query"].tolist()
    pairs = Pairs.from_matches(output.sets["decoder"], targets, matches[:6], torch.tensor(5.0))
    term_losses = torch.stack([term(pairs) for term in model.criterion.terms[:3]], 1)
    assert_close(term_losses, expected["losses"], rtol=1e-5, atol=0)
    if "topk" in expected:
        assert_within_tolerance(output.decoded.proposals.logits[..., 0], expected["enc_logit0"])
        assert_within_tolerance(output.decoded.proposals.boxes, expected["enc_boxes"])
        assert matches[6, targets.valid].tolist() == expected["enc_matched_token"].tolist()
    if "pred_masks" in expected:
        mask_logits = output.main.masks.compute_logits(torch.arange(0, 100, 25).expand(2, -1))
        assert_within_tolerance(mask_logits, expected["pred_masks"])
        for sample, size, boxes in zip(samples, golden.SIZES, golden.BOXES, strict=True):
            sample.gt_instances.masks = make_ellipse_masks(
                size, torch.tensor(boxes, dtype=torch.float64)
            )
    total_loss = sum(model(images, samples, mode="loss").values())
    assert float(total_loss) == pytest.approx(float(expected["total_loss"]), rel=1e-5)
    if "mask_losses" in expected:
        planes = torch.empty(get_mask_buffer_shape(images, 3), dtype=torch.uint8)
        targets = targets._replace(masks=pack_masks(get_sample_masks(samples), planes))
        mask_losses = model.criterion.terms[-1].compute_components(pairs._replace(targets=targets))
        assert mask_losses.tolist() == pytest.approx(expected["mask_losses"].tolist(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["deformable_plain", "deformable_refine"])
@torch.no_grad()
def test_fp32_outputs_are_within_tolerance_of_golden_values(case, device):
    model = load_golden_model(case, torch.float32).to(device)
    expected = golden.load_expected(case)
    samples = golden.make_samples(model.bbox_head.rows.tolist())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = model(golden.make_images().float().to(device), samples, mode="tensor")
    assert_within_tolerance(output.logits[-1, ..., ::10].cpu(), expected["pred_logits"], 2e-4)
    assert_within_tolerance(output.boxes[-1].cpu(), expected["pred_boxes"], 2e-4)
