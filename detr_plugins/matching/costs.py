"""Match costs for all layers and images at once, as (layers, batch, slots, queries)."""

from typing import Any, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor

from ..ops.boxes import compute_iou, cxcywh_to_xyxy
from .prediction_sets import PredictionSet
from .targets import Targets


@runtime_checkable
class BatchedCost(Protocol):
    """A custom match cost, registered in `TASK_UTILS`."""

    weight: float

    def batched(self, predictions: PredictionSet, targets: Targets) -> Tensor:
        """Return the unweighted (layers, batch, slots, queries) costs."""


def compute_focal_losses(logits: Tensor, alpha: float, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the focal loss of a positive and of a negative label. Finite logits give finite losses."""
    positive_loss = alpha * (-logits).sigmoid() ** gamma * F.softplus(-logits)
    negative_loss = (1 - alpha) * logits.sigmoid() ** gamma * F.softplus(logits)
    return positive_loss, negative_loss


def _gather_target_classes(scores: Tensor, targets: Targets) -> Tensor:
    """Select each target's class from (layers, batch, queries, logits) `scores`."""
    index = targets.labels[None, :, :, None].expand(len(scores), -1, -1, scores.shape[2])
    return scores.transpose(2, 3).gather(2, index)


def _compute_focal_cost(cost: Any, predictions: PredictionSet, targets: Targets) -> Tensor:
    logits = _gather_target_classes(predictions.logits, targets)
    positive_loss, negative_loss = compute_focal_losses(logits, cost.alpha, cost.gamma)
    return positive_loss - negative_loss


def _compute_softmax_cost(cost: Any, predictions: PredictionSet, targets: Targets) -> Tensor:
    return -_gather_target_classes(predictions.logits.softmax(-1), targets)


def _compute_l1_cost(cost: Any, predictions: PredictionSet, targets: Targets) -> Tensor:
    predicted_boxes = predictions.boxes
    target_boxes = targets.boxes
    if cost.box_format == "xyxy":
        predicted_boxes = cxcywh_to_xyxy(predicted_boxes)
        target_boxes = cxcywh_to_xyxy(target_boxes)
    return (predicted_boxes[:, :, None] - target_boxes[:, :, None]).abs().sum(-1)


def _compute_iou_cost(cost: Any, predictions: PredictionSet, targets: Targets) -> Tensor:
    is_generalized = {"giou": True, "iou": False}[cost.iou_mode]
    return -compute_iou(predictions.boxes[:, :, None], targets.boxes[:, :, None], is_generalized)


_MMDET_COST_FUNCTIONS = {
    "FocalLossCost": _compute_focal_cost,
    "ClassificationCost": _compute_softmax_cost,
    "BBoxL1Cost": _compute_l1_cost,
    "IoUCost": _compute_iou_cost,
}


def compute_weighted_cost(cost: Any, predictions: PredictionSet, targets: Targets) -> Tensor:
    """Evaluate `cost`, a `BatchedCost` or one of MMDetection's four standard match costs."""
    if isinstance(cost, BatchedCost):
        return cost.weight * cost.batched(predictions, targets)
    type_name = type(cost).__name__
    if type_name not in _MMDET_COST_FUNCTIONS:
        raise ValueError(
            f"match_costs contains {type_name}, which works with assign() only. Use a cost with a "
            f"batched() method, or one of {list(_MMDET_COST_FUNCTIONS)}."
        )
    return cost.weight * _MMDET_COST_FUNCTIONS[type_name](cost, predictions, targets)
