"""D-FINE's loss terms on the distributions of box edges. They are zero for sets without those.

They read the extras that `DistributionHead` describes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..matching.schemes import Pairs
from ..ops.boxes import cxcywh_to_xyxy
from ..ops.indexing import gather_rows


def _make_zero_losses(pairs: Pairs) -> Tensor:
    return pairs.predictions.logits.new_zeros(len(pairs.queries))


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average (layers, batch, queries) `values` in each layer, where the (batch, queries) `mask` is true."""
    return (values * mask).sum((1, 2)) / mask.sum().clamp(min=1)


@TASK_UTILS.register_module()
@dataclass
class EdgeTerm:
    """D-FINE's fine-grained localization loss: cross-entropy on the two bins around each target edge.

    Args:
        weight: The factor of this term in the total loss.
        name: The term's key in the log.
    """

    weight: float = 0.15
    name: str = "loss_fgl"

    def __call__(self, pairs: Pairs) -> Tensor:
        extras = pairs.predictions.extras
        if "edges" not in extras:
            return _make_zero_losses(pairs)
        reference_boxes = gather_rows(extras["reference_boxes"].detach(), pairs.queries)
        bin_offsets = extras["weighting_function"][0, 0, 0]
        deltas = cxcywh_to_xyxy(pairs.targets.boxes) - cxcywh_to_xyxy(reference_boxes)
        outward_deltas = torch.cat([-deltas[..., :2], deltas[..., 2:]], -1)
        sizes = reference_boxes[..., 2:].repeat(1, 1, 1, 2) + 1e-16
        target_offsets = (outward_deltas / sizes).clamp(bin_offsets[0], bin_offsets[-1])[..., None]

        lower_bins = (target_offsets >= bin_offsets[1:-1]).sum(-1, keepdim=True)
        upper_bins = lower_bins + 1
        lower_offsets = bin_offsets[lower_bins]
        upper_weights = (target_offsets - lower_offsets) / (bin_offsets[upper_bins] - lower_offsets)

        edge_logits = gather_rows(extras["edges"], pairs.queries).unflatten(-1, (4, -1))
        cross_entropy = -edge_logits.log_softmax(-1)
        lower_losses = cross_entropy.gather(-1, lower_bins)
        upper_losses = cross_entropy.gather(-1, upper_bins)
        edge_losses = torch.lerp(lower_losses, upper_losses, upper_weights)
        return pairs.over_targets(edge_losses.sum((3, 4)) * pairs.overlaps) / pairs.normaliser


@TASK_UTILS.register_module()
@dataclass
class DistillationTerm:
    """D-FINE's decoupled distillation focal loss: earlier layers learn the last one's distributions.

    It belongs in the loss's `pooled_terms`.

    Args:
        weight: The factor of this term in the total loss.
        temperature: The softmax temperature of the teacher's and the students' distributions.
        name: The term's key in the log.
    """

    weight: float = 1.5
    temperature: float = 5.0
    name: str = "loss_ddf"

    def __call__(self, pairs: Pairs) -> Tensor:
        predictions = pairs.predictions
        positive_fraction = pairs.positive_fraction
        if positive_fraction is None:
            raise ValueError("DistillationTerm belongs in the loss's pooled_terms, not in terms.")
        if "edges" not in predictions.extras:
            return _make_zero_losses(pairs)
        edge_logits = predictions.extras["edges"].unflatten(-1, (4, -1))
        log_probabilities = (edge_logits / self.temperature).log_softmax(-1)
        teacher = log_probabilities[-1].detach()
        students = log_probabilities[:-1]
        divergence = self.temperature**2 * (teacher.exp() * (teacher - students)).sum(-1).mean(-1)

        is_positive = pairs.targets.valid
        is_negative = pairs.counted & ~is_positive
        teacher_scores = predictions.logits[-1].detach().sigmoid().amax(-1)
        positive_loss = _compute_masked_mean(divergence * pairs.overlaps[:-1], is_positive)
        negative_loss = _compute_masked_mean(divergence * teacher_scores, is_negative)
        positive_root = positive_fraction.sqrt()
        positive_weight = positive_root / (positive_root + (1 - positive_fraction).sqrt())
        student_losses = positive_weight * positive_loss + (1 - positive_weight) * negative_loss
        return F.pad(student_losses, (0, 1))
