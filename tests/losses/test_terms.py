from math import exp, log

import pytest
import torch

from detr_plugins.losses.terms import MatchabilityTerm, VarifocalTerm

from .pairs import REFERENCE_BOX, make_pairs

TARGET_BOX = [0.5, 0.5, 0.2, 0.2]  # Its IoU with `REFERENCE_BOX` is 0.5.
SCORE = 1 / (1 + exp(-1))  # Of the positive query. The negative query has 1 - SCORE.


def make_two_query_pairs(logits, predicted_box):
    return make_pairs(torch.zeros(1, 2, 4, 5), logits, predicted_box, TARGET_BOX, [True, False])


def test_varifocal_target_is_the_iou_and_zero_for_a_negative_size():
    negative_loss = 0.75 * (1 - SCORE) ** 2 * -log(SCORE)
    positive_loss = 0.5 * -(0.5 * log(SCORE) + 0.5 * log(1 - SCORE))
    cases = (REFERENCE_BOX, negative_loss + positive_loss), ([0.5, 0.5, -0.2, -0.4], negative_loss)
    for predicted_box, expected in cases:
        pairs = make_two_query_pairs(torch.tensor([1.0, -1.0]), predicted_box)
        assert VarifocalTerm()(pairs).item() == pytest.approx(expected / 2, 1e-5)


def test_matchability_target_is_a_power_of_the_iou_with_unit_weight():
    logits = torch.tensor([1.0, -1.0], requires_grad=True)
    target = 0.5**1.5
    loss = MatchabilityTerm()(make_two_query_pairs(logits, REFERENCE_BOX))
    positive_loss = -(target * log(SCORE) + (1 - target) * log(1 - SCORE))
    negative_loss = -((1 - SCORE) ** 1.5) * log(SCORE)
    assert loss.item() == pytest.approx((positive_loss + negative_loss) / 2, 1e-5)
    (gradient,) = torch.autograd.grad(loss, logits)  # The focal weight is detached.
    assert gradient.tolist() == pytest.approx([(SCORE - target) / 2, (1 - SCORE) ** 2.5 / 2], 1e-5)
