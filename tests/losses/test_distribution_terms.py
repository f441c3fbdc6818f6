from math import log, sqrt

import pytest
import torch

from detr_plugins.losses.distribution_terms import DistillationTerm, EdgeTerm

from .pairs import REFERENCE_BOX, make_pairs


def test_edge_term_interpolates_between_the_two_nearest_bins():
    # The reference box spans x 0.4 to 0.6 and y 0.3 to 0.7. Its edges must move outward by
    # 0.1, -0.25, 1.5 (beyond the last bin) and 0.
    target_box = [0.64, 0.55, 0.52, 0.3]
    edge_logits = torch.tensor([0.1, 0.2, 0.4, 0.25, 0.05]).log().repeat(1, 2, 4, 1)
    pairs = make_pairs(edge_logits, torch.zeros(2), REFERENCE_BOX, target_box, [True, False])
    cross_entropy = -(0.6 * log(0.4) + 0.4 * log(0.25)) - log(0.2) - log(0.05) - log(0.4)
    iou = 0.06 / (0.08 + 0.156 - 0.06)
    assert EdgeTerm()(pairs).item() == pytest.approx(cross_entropy * iou / 2, 1e-5)


def test_distillation_term_weights_positive_and_negative_queries():
    teacher_probabilities = torch.tensor([0.4, 0.3, 0.1, 0.1, 0.1])
    teacher_logits = (5 * teacher_probabilities.log()).repeat(3, 4, 1)
    edge_logits = torch.stack([torch.zeros(3, 4, 5), teacher_logits]).requires_grad_()
    # The teacher's scores for the two negative queries are 0.5 and 0.75.
    logits = torch.tensor([[9.0, 9, 9], [9, 0, log(3)]])
    pairs = make_pairs(
        edge_logits, logits, REFERENCE_BOX, [0.5, 0.5, 0.2, 0.2], [True, False, False]
    )
    losses = DistillationTerm()(pairs._replace(positive_fraction=torch.tensor(1 / 3)))
    divergence = 25 * (0.4 * log(2) + 0.3 * log(1.5) + 0.3 * log(0.5))
    expected = divergence * (1 * 0.5 + sqrt(2) * 0.625) / (1 + sqrt(2))
    assert losses.tolist() == pytest.approx([expected, 0], 1e-5)
    ((student_gradient, teacher_gradient),) = torch.autograd.grad(losses.sum(), edge_logits)
    assert student_gradient.any()
    assert not teacher_gradient.any()
