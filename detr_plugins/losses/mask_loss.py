"""The dice loss, and the loss term of DETR's panoptic head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.basic import resize_feature_map
from ..matching.costs import compute_focal_losses
from ..matching.schemes import Pairs
from ..ops.precision import upcast_to_fp32


def compute_dice_loss(intersection: Tensor, predicted_area: Tensor, target_area: Tensor) -> Tensor:
    return 1 - (2 * intersection + 1) / (predicted_area + target_area + 1)


@dataclass
class WholeMaskTerm:
    """DETR's focal and dice losses of the last layer's masks, upsampled to the targets' size."""

    weight: float = 1.0
    name: str = "loss_mask"

    def compute_components(self, pairs: Pairs) -> Tensor:
        """Return the focal loss and the dice loss, as (2,)."""
        predicted_masks = pairs.predictions.masks
        target_masks = pairs.targets.masks
        if predicted_masks is None or target_masks is None:
            return pairs.normaliser.new_zeros(2)
        targets = target_masks.planes[target_masks.plane_indices][..., 1:-1, 1:-1].bool()
        logits = upcast_to_fp32(predicted_masks.compute_logits(pairs.queries[-1]))
        logits = resize_feature_map(logits, targets.shape[2:], "bilinear")
        focal_loss = torch.where(targets, *compute_focal_losses(logits, alpha=0.25, gamma=2.0))
        focal_loss = focal_loss.mean((2, 3))
        probabilities = logits.sigmoid()
        intersection = (probabilities * targets).sum((2, 3))
        dice_loss = compute_dice_loss(intersection, probabilities.sum((2, 3)), targets.sum((2, 3)))
        losses = torch.stack([focal_loss, dice_loss]) * pairs.matched[-1]
        return losses.sum((1, 2)) / pairs.normaliser

    def __call__(self, pairs: Pairs) -> Tensor:
        last_layer_loss = self.compute_components(pairs).sum(0, keepdim=True)
        return F.pad(last_layer_loss, (len(pairs.queries) - 1, 0))
