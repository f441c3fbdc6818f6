import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from detr_plugins import pack_targets
from detr_plugins.errors import InputError
from detr_plugins.families import FAMILIES
from detr_plugins.losses.set_loss import SetPredictionLoss
from detr_plugins.losses.terms import FocalTerm, VarifocalTerm
from detr_plugins.matching.prediction_sets import MAIN_SET, PredictionSet
from detr_plugins.matching.targets import Targets
from detr_plugins.ops.boxes import cxcywh_to_xyxy

from ..support.models import build_with_overrides, compute_losses, make_batch


@pytest.mark.parametrize("target_counts", [(3, 1), (0, 2), (0, 0)])
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_default_terms_match_torchvision_losses(scoring, target_counts):
    criterion = SetPredictionLoss(scoring)
    targets = pack_targets(make_batch(counts=target_counts)["data_samples"], 5)
    logits = torch.randn(2, 7, 3 + (scoring == "softmax"))
    boxes = torch.rand(2, 7, 4)
    costs = criterion.assigner.compute_costs(PredictionSet(logits, boxes), targets)
    (matches,) = criterion.assigner.solve([costs], torch.tensor(target_counts))
    image_indices, slots = targets.valid.nonzero().T
    query_indices = matches[image_indices, slots]
    normalizer = max(sum(target_counts), 1)

    labels = torch.full((2, 7), 3)
    labels[image_indices, query_indices] = targets.labels[image_indices, slots]
    if scoring == "sigmoid":
        one_hot_labels = F.one_hot(labels, 4)[..., :3].float()
        class_loss = 2 * sigmoid_focal_loss(logits, one_hot_labels, reduction="sum") / normalizer
    else:
        class_weights = torch.tensor([1, 1, 1, 0.1])
        class_loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), class_weights)
    matched_boxes = boxes[image_indices, query_indices]
    target_boxes = targets.boxes[image_indices, slots]
    l1_loss = F.l1_loss(matched_boxes, target_boxes, reduction="sum")
    giou_loss = generalized_box_iou_loss(
        cxcywh_to_xyxy(matched_boxes), cxcywh_to_xyxy(target_boxes), "sum"
    )
    expected = {
        "loss_cls": class_loss,
        "loss_bbox": 5 * l1_loss / normalizer,
        "loss_iou": 2 * giou_loss / normalizer,
    }
    assert_close(criterion(logits, boxes, targets), expected)


def test_pooled_terms_use_the_most_frequent_target_of_each_query():
    criterion = SetPredictionLoss(
        terms=[{"type": "L1Term", "weight": 1, "name": "loss_one_to_one"}],
        pooled_terms=[{"type": "L1Term", "weight": 1}],
    )
    targets = Targets.stack([torch.tensor([0, 0])], [torch.tensor([[0.1] * 4, [0.7] * 4])])
    # Query 0 gets the first target twice and the second once. Queries 1 and 2 get one target each.
    matches = torch.tensor([[[0, 1]], [[0, 1]], [[2, 0]]])
    boxes = torch.tensor([0.2, 0.4, 0.5, 0.9])[:, None].expand(3, 1, 4, 4)
    normalizers = criterion.count_pairs(targets, matches)
    sets = {MAIN_SET: PredictionSet(torch.zeros(3, 1, 4, 1), boxes)}
    losses = criterion.compute_losses(sets, targets, matches, normalizers)
    assert losses["loss_one_to_one"].item() == pytest.approx(4 * (0.4 + 0.5) / 2)
    assert losses["loss_bbox"].item() == pytest.approx(4 * (0.1 + 0.3 + 0.4) / 3)


@pytest.mark.parametrize("target_counts", [(3, 1), (0, 6)])  # A group has only five queries.
def test_grouped_loss_equals_the_mean_of_per_group_losses(target_counts):
    torch.manual_seed(0)
    criterion = SetPredictionLoss()
    targets = pack_targets(make_batch(counts=target_counts)["data_samples"])
    logits = torch.randn(2, 2, 15, 3)
    boxes = torch.rand(2, 2, 15, 4)
    sets = {MAIN_SET: PredictionSet(logits, boxes, groups=3)}
    normalizers = torch.full((2,), float(sum(target_counts)))
    costs = criterion.compute_costs(sets, targets)
    matches = criterion.assigner.solve(costs, torch.tensor(target_counts))
    group_losses = [
        criterion(group_logits, group_boxes, targets)
        for group_logits, group_boxes in zip(logits.chunk(3, 2), boxes.chunk(3, 2), strict=True)
    ]
    expected = {name: sum(losses[name] for losses in group_losses) / 3 for name in group_losses[0]}
    assert_close(criterion.compute_losses(sets, targets, matches, normalizers), expected)


@pytest.mark.parametrize("name", [family.example_config for family in FAMILIES])
def test_class_term_override_replaces_only_the_class_term(name):
    default_model = build_with_overrides(name)
    if default_model.bbox_head.scoring == "softmax":
        with pytest.raises(InputError, match="scoring='sigmoid'"):
            build_with_overrides(name, {"loss.class_term": "VarifocalTerm"})
        return
    default_terms = default_model.criterion.terms
    term_type = VarifocalTerm if type(default_terms[0]) is FocalTerm else FocalTerm
    overrides = {"loss.class_term": term_type.__name__, "loss.class_weight": 3}
    model = build_with_overrides(name, overrides)
    assert model.criterion.terms[0] == term_type(weight=3)
    assert model.criterion.terms[1:] == default_terms[1:]
    assert compute_losses(model, make_batch())["loss_cls"] > 0


def test_varifocal_override_changes_class_loss_but_not_box_loss():
    default_losses = compute_losses(build_with_overrides("dino_r50"), make_batch())
    model = build_with_overrides("dino_r50", {"loss.class_term": "VarifocalTerm"})
    losses = compute_losses(model, make_batch())
    assert losses["loss_bbox"] == default_losses["loss_bbox"]
    assert 0 < losses["loss_cls"] < default_losses["loss_cls"]


def test_overrides_apply_to_pooled_terms_or_are_rejected():
    criterion = build_with_overrides("dfine_s", {"loss.l1_weight": 7, "loss.gamma": 1.5}).criterion
    assert criterion.terms[0].gamma == 1.5
    assert criterion.terms[1].weight == 7
    with pytest.raises(InputError, match="giou_weight could change"):
        SetPredictionLoss(terms=[{"type": "FocalTerm"}], giou_weight=1)
    with pytest.raises(InputError, match=r"one number for all classes, not \[1, 2, 5\]"):
        SetPredictionLoss(class_weight=[1, 2, 5])
