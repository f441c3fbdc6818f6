"""Classification and box loss terms.

Each returns one unweighted value per layer, and causes no host-device synchronization.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..matching.costs import compute_focal_losses
from ..matching.schemes import Pairs
from ..ops.boxes import compute_iou


class LossTerm(Protocol):
    """A term, registered in `TASK_UTILS`. `name` is its key in the log, and starts with 'loss'."""

    name: str
    weight: float

    def __call__(self, pairs: Pairs) -> Tensor: ...


@TASK_UTILS.register_module()
@dataclass
class FocalTerm:
    """Sigmoid focal loss over all queries, divided by the number of targets.

    Args:
        weight: The factor of this term in the total loss.
        alpha: The weight of the positives. The negatives get 1 - `alpha`.
        gamma: The focusing exponent.
        name: The term's key in the log.
    """

    weight: float = 2.0
    alpha: float = 0.25
    gamma: float = 2.0
    name: str = "loss_cls"

    def __call__(self, pairs: Pairs) -> Tensor:
        # Every logit is scored as a negative, and the matched ones are then corrected.
        logits = pairs.predictions.logits
        _, background_loss = compute_focal_losses(logits, self.alpha, self.gamma)
        matched_logits = pairs.at_labels(logits)
        positive_loss, negative_loss = compute_focal_losses(matched_logits, self.alpha, self.gamma)
        background_total = pairs.over_queries(background_loss.sum(3))
        correction = pairs.over_targets(positive_loss - negative_loss)
        return (background_total + correction) / pairs.normaliser


class QualityTerm(ABC):
    """A classification term whose target for a matched query depends on the IoU of its box."""

    @abstractmethod
    def compute_negative_loss(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_positive_loss(self, logits: Tensor, ious: Tensor) -> Tensor: ...

    def __call__(self, pairs: Pairs) -> Tensor:
        # Every logit is scored as a negative, and the matched ones are then corrected.
        logits = pairs.predictions.logits
        matched_logits = pairs.at_labels(logits)
        background_total = pairs.over_queries(self.compute_negative_loss(logits).sum(3))
        positive_loss = self.compute_positive_loss(matched_logits, pairs.overlaps)
        correction = pairs.over_targets(positive_loss - self.compute_negative_loss(matched_logits))
        return (background_total + correction) / pairs.normaliser


def _compute_binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.softplus(logits) - targets * logits


@TASK_UTILS.register_module()
@dataclass
class VarifocalTerm(QualityTerm):
    """Varifocal loss: the IoU of a matched query's box is both its target and its weight.

    Args:
        weight: The factor of this term in the total loss.
        alpha: The weight of the negatives.
        gamma: The focusing exponent of the negatives.
        name: The term's key in the log.
    """

    weight: float = 1.0
    alpha: float = 0.75
    gamma: float = 2.0
    name: str = "loss_cls"

    def compute_negative_loss(self, logits: Tensor) -> Tensor:
        return self.alpha * logits.detach().sigmoid() ** self.gamma * F.softplus(logits)

    def compute_positive_loss(self, logits: Tensor, ious: Tensor) -> Tensor:
        return ious * _compute_binary_cross_entropy(logits, ious)


@TASK_UTILS.register_module()
@dataclass
class MatchabilityTerm(QualityTerm):
    """DEIM's matchability-aware loss. Matches with a low IoU keep their full weight.

    Args:
        weight: The factor of this term in the total loss.
        gamma: A matched query's target is its IoU to this power. It is also the focusing exponent
            of the negatives.
        name: The term's key in the log.
    """

    weight: float = 1.0
    gamma: float = 1.5
    name: str = "loss_cls"

    def compute_negative_loss(self, logits: Tensor) -> Tensor:
        return logits.detach().sigmoid() ** self.gamma * F.softplus(logits)

    def compute_positive_loss(self, logits: Tensor, ious: Tensor) -> Tensor:
        return _compute_binary_cross_entropy(logits, ious**self.gamma)


@TASK_UTILS.register_module()
@dataclass
class IoUAwareTerm(QualityTerm):
    """RF-DETR's IoU-aware loss: the target is a weighted geometric mean of the score and the IoU.

    Args:
        weight: The factor of this term in the total loss.
        alpha: The exponent of the score in that mean. The IoU gets 1 - `alpha`.
        gamma: The focusing exponent of the negatives.
        name: The term's key in the log.
    """

    weight: float = 1.0
    alpha: float = 0.25
    gamma: float = 2.0
    name: str = "loss_cls"

    def compute_negative_loss(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() ** self.gamma * F.softplus(logits)

    def compute_positive_loss(self, logits: Tensor, ious: Tensor) -> Tensor:
        targets = logits.detach().sigmoid() ** self.alpha * ious ** (1 - self.alpha)
        return _compute_binary_cross_entropy(logits, targets.clamp(min=0.01))


@TASK_UTILS.register_module()
@dataclass
class CrossEntropyTerm:
    """DETR's softmax cross-entropy, as a weighted mean over the queries. The last logit is no-object.

    Args:
        weight: The factor of this term in the total loss.
        no_object_weight: The weight of an unmatched query in the mean. A matched one has 1.
        name: The term's key in the log.
    """

    weight: float = 1.0
    no_object_weight: float = 0.1
    name: str = "loss_cls"

    def __call__(self, pairs: Pairs) -> Tensor:
        # Every query is scored as no-object, and the matched ones are then corrected.
        cross_entropy = -pairs.predictions.logits.log_softmax(3)
        background_loss = self.no_object_weight * cross_entropy[..., -1]
        positive_loss = pairs.at_labels(cross_entropy)
        negative_loss = background_loss.gather(2, pairs.queries)
        background_total = pairs.over_queries(background_loss)
        correction = pairs.over_targets(positive_loss - negative_loss)
        positive_count = pairs.matched.sum((1, 2)).to(cross_entropy.dtype)
        negative_count = pairs.counted.sum() - positive_count
        total_weight = positive_count + self.no_object_weight * negative_count
        return (background_total + correction) / total_weight.clamp(min=1e-6)


@TASK_UTILS.register_module()
@dataclass
class L1Term:
    """The L1 distance of matched cxcywh boxes, divided by the number of targets.

    Args:
        weight: The factor of this term in the total loss.
        name: The term's key in the log.
    """

    weight: float = 5.0
    name: str = "loss_bbox"

    def __call__(self, pairs: Pairs) -> Tensor:
        distances = (pairs.boxes - pairs.targets.boxes).abs().sum(3)
        return pairs.over_targets(distances) / pairs.normaliser


@TASK_UTILS.register_module()
@dataclass
class GIoUTerm:
    """The generalized IoU loss of matched boxes, divided by the number of targets.

    Args:
        weight: The factor of this term in the total loss.
        name: The term's key in the log.
        epsilon: Added to the areas of the union and of the enclosing box, which are divisors.
    """

    weight: float = 2.0
    name: str = "loss_iou"
    epsilon: float = 0.0

    def __call__(self, pairs: Pairs) -> Tensor:
        gious = compute_iou(pairs.boxes, pairs.targets.boxes, eps=self.epsilon)
        return pairs.over_targets(1 - gious) / pairs.normaliser
