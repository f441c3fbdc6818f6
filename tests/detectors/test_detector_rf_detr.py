"""RF-DETR against the authors' outputs, in fp64."""

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch.testing import assert_close

from detr_plugins import load_detector, load_weights, pack_targets
from detr_plugins.acceleration.synthetic_batches import make_ellipse_masks
from detr_plugins.checkpoints.config_inference import identify_config
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.detectors.masks import get_mask_buffer_shape, get_sample_masks, pack_masks
from detr_plugins.matching.schemes import OneToOne

from ..support import golden
from ..support.models import (
    build_model,
    build_tiny_model,
    compute_losses,
    count_parameters,
    get_gradients,
    make_batch,
)

CASES = {  # By golden file: the config, and the image size.
    "rf_detr_nano": ("rf_detr_nano", (256, 448)),
    "rf_detr_seg": ("rf_detr_seg_nano", (168, 216)),
}
PARAMETER_COUNTS = {
    "nano": 30_467_298,
    "small": 32_111_170,
    "medium": 33_687_458,
    "large": 33_933_218,
    "seg_nano": 33_577_475,
    "seg_small": 33_711_107,
    "seg_medium": 35_694_259,
    "seg_large": 35_873_971,
    "seg_xlarge": 38_113_635,
    "seg_xxlarge": 38_648_163,
}


def build_on_meta_device(name):
    config = load_config(name)
    config.model = strip_weight_initialization(config.model)
    with torch.device("meta"):
        return config, build_model(config)


@pytest.fixture(scope="module", params=CASES)
def golden_case(request):
    """The model, the images, the data samples and the expected values."""
    name, size = CASES[request.param]
    model = load_detector(name).double()
    checkpoint = Checkpoint(name, None, golden.make_weights(request.param), {})
    assert identify_config(checkpoint) == name
    load_weights(model, checkpoint, exact=True)
    samples = golden.make_samples(model.bbox_head.rows.tolist(), [size] * 2)
    for sample, boxes, original_size in zip(
        samples, golden.BOXES, golden.ORIGINAL_SIZES, strict=True
    ):
        sample.gt_instances.masks = make_ellipse_masks(
            size, torch.tensor(boxes, dtype=torch.float64)
        )
        scale_factor = size[1] / original_size[1], size[0] / original_size[0]
        sample.set_metainfo({"scale_factor": scale_factor})
    return model, golden.make_images([size] * 2), samples, golden.load_expected(request.param)


def assert_close_fp64(actual, expected):
    assert_close(actual, expected.to(actual), atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("variant", PARAMETER_COUNTS)
def test_parameter_counts_match_official_models(variant):
    _, model = build_on_meta_device(f"rf_detr_{variant}")
    unused_mask_token_size = 384
    assert count_parameters(model) + unused_mask_token_size == PARAMETER_COUNTS[variant]


@pytest.mark.slow
@torch.no_grad()
def test_outputs_match_golden_values(golden_case):
    model, images, samples, expected = golden_case
    feature_maps = []
    with model.backbone.register_forward_hook(
        lambda module, inputs, outputs: feature_maps.extend(outputs)
    ):
        output = model.eval()(images, samples, mode="tensor")
    assert_close_fp64(torch.stack(feature_maps)[:, :, ::192], expected["taps"])
    assert_close_fp64(output.decoded.memory.features[..., ::64], expected["memory"])
    expected_proposal_scores = expected["enc_scores"].gather(1, expected["topk"].long())
    assert_close_fp64(output.decoded.proposals.logits.amax(2), expected_proposal_scores)
    assert_close_fp64(output.decoded.proposals.boxes, expected["enc_boxes"])
    assert_close_fp64(output.decoded.initial_queries.anchors, expected["anchors"])
    assert_close_fp64(output.boxes[:-1, :, ::10], expected["aux_boxes"])
    assert_close_fp64(output.boxes[-1], expected["pred_boxes"])
    assert_close_fp64(output.logits[-1, ..., ::10], expected["pred_logits"])
    if "pred_masks" not in expected:
        square_output = model(golden.make_images([(384, 384)] * 2), None, mode="tensor")
        assert_close_fp64(square_output.logits[-1, ..., ::10], expected["square_pred_logits"])
        assert_close_fp64(square_output.boxes[-1], expected["square_pred_boxes"])
        return
    masks = output.main.masks.compute_logits(torch.arange(100).expand(2, -1))
    assert_close_fp64(masks.mean((2, 3)), expected["mask_means"])
    assert_close_fp64(masks[:, ::25, ::2, ::2], expected["pred_masks"])

    # The authors rank all 91 logits, and resize a mask in one step.
    for index, sample in enumerate(model.predict(images, samples)):
        is_coco_class = torch.isin(expected["det_labels"][index], model.bbox_head.rows)
        instances = sample.pred_instances[: int(is_coco_class.sum())]
        assert len(instances) > 10
        assert_close_fp64(instances.scores, expected["det_scores"][index, is_coco_class])
        max_coordinates = torch.tensor(golden.ORIGINAL_SIZES[index][::-1] * 2)
        clipped_boxes = instances.bboxes.clamp(0 * max_coordinates, max_coordinates)
        assert_close_fp64(clipped_boxes, expected["det_boxes"][index, is_coco_class])
        area_errors = instances.masks.sum((1, 2)) - expected["det_areas"][index, is_coco_class]
        assert area_errors.abs().max() < 0.004 * instances.masks[0].numel()


@pytest.mark.slow
def test_grouped_matches_losses_and_gradients_equal_golden_values(golden_case, monkeypatch):
    model, images, samples, expected = golden_case
    criterion = model.criterion
    planes = torch.empty(get_mask_buffer_shape(images, 3), dtype=torch.uint8)
    targets = pack_targets(samples)._replace(masks=pack_masks(get_sample_masks(samples), planes))
    for component in (criterion.terms[-1], criterion.assigner.match_costs[-1]):
        monkeypatch.setattr(component, "sample_points", golden.sample_mask_points, raising=False)
    step = model.train().compute_matching_costs(images, None, targets)
    matches = criterion.assigner.solve(step.costs, torch.tensor([3, 2]))
    # The golden file has the proposals first.
    layer_matches = matches[:, targets.valid].unflatten(0, (-1, 13)).roll(1, 0)
    assert layer_matches.tolist() == expected["matched_query"].tolist()
    assert_close_fp64(step.output.boxes[-1, :, ::50], expected["train_boxes"])

    sets = [predictions.prepare_for_loss() for predictions in step.output.sets.values()]
    normalizers = torch.tensor([5.0, 5.0])
    set_losses = []
    for pairs in OneToOne().make_pairs(sets, step.targets, matches, normalizers):
        detection_losses = torch.stack([term(pairs) for term in criterion.terms[:3]], 1)
        mask_losses = [term.compute_components(pairs) for term in criterion.terms[3:]]
        set_losses.append(torch.cat([detection_losses, *mask_losses], 1))
    assert_close_fp64(torch.cat(set_losses[::-1]), expected["losses"])
    total_loss = sum(model.compute_losses(step, matches, normalizers).values())
    assert_close_fp64(total_loss, expected["total_loss"])

    parameter_names = [
        "backbone.patches.weight",
        "backbone.position",
        "neck.entry.0.weight",
        "transformer.queries.projections.12.weight",
        "bbox_head.regressors.1.layers.2.weight",
        "transformer.queries.table",
        "transformer.decoder.0.feed_forward.branch.expand.weight",
        "bbox_head.classifiers.0.weight",
        "bbox_head.regressors.0.layers.2.weight",
    ]
    if model.has_instance_masks:
        parameter_names += [
            "bbox_head.blocks.0.depthwise.weight",
            "bbox_head.pixel_projection.weight",
        ]
    parameters = list(map(model.get_parameter, parameter_names))
    gradients = list(torch.autograd.grad(total_loss, parameters))
    # The authors store the queries' box deltas and content as two parameters.
    gradients[5:6] = gradients[5][..., 256:], gradients[5][..., :256]
    gradient_norms = torch.stack([gradient.norm() for gradient in gradients])
    assert_close_fp64(gradient_norms, expected["grad_norms"])


def test_learning_rates_decay_by_backbone_layer():
    config, model = build_on_meta_device("rf_detr_nano")
    config.optim_wrapper.optimizer.fused = False
    groups = build_optim_wrapper(model, config.optim_wrapper).optimizer.param_groups
    actual = {
        parameter: (group["lr"], group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }
    backbone_lr = 1.5e-4 * 0.7**2
    for name, expected in {
        "backbone.position": (backbone_lr * 0.8**14, 0),
        "backbone.blocks.0.mlp.fc1.weight": (backbone_lr * 0.8**13, 1e-4),
        "backbone.blocks.11.mlp.fc1.bias": (backbone_lr * 0.8**2, 0),
        "backbone.norm.weight": (backbone_lr, 0),
        "neck.norm.bias": (1e-4, 1e-4),
        "transformer.decoder.1.feed_forward.norm.weight": (0.7e-4, 1e-4),
        "bbox_head.classifiers.13.weight": (1e-4, 1e-4),
    }.items():
        assert actual[model.get_parameter(name)] == pytest.approx(expected), name


@pytest.mark.parametrize("name", ["rf_detr_nano", "rf_detr_seg_nano"])
@pytest.mark.parametrize(("size", "target_counts"), [((32, 32), (2, 9)), ((96, 128), (0, 0))])
def test_every_parameter_gets_a_gradient_with_few_tokens_or_no_targets(name, size, target_counts):
    model = build_tiny_model(name).train()
    sum(compute_losses(model, make_batch([size] * 2, target_counts)).values()).backward()
    gradients = get_gradients(model)
    assert gradients.keys() == dict(model.named_parameters()).keys()
    assert all(gradient.isfinite().all() for gradient in gradients.values())
