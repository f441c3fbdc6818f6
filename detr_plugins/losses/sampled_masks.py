"""Mask DINO's and RF-DETR's match cost and loss term, which compare masks at random points."""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..matching.prediction_sets import DotProductMasks, PredictionSet, compute_mask_logits
from ..matching.schemes import Pairs
from ..matching.targets import TargetMasks, Targets
from ..ops.indexing import gather_rows
from ..ops.point_sampling import sample_feature_maps
from ..ops.precision import disable_autocast
from .mask_loss import compute_dice_loss


def _get_masks(predictions: PredictionSet, targets: Targets) -> tuple[DotProductMasks, TargetMasks]:
    if not isinstance(predictions.masks, DotProductMasks) or targets.masks is None:
        raise ValueError(
            "SampledMaskCost and SampledMaskTerm need target masks, and a bbox_head that predicts "
            "DotProductMasks."
        )
    return predictions.masks, targets.masks


def _sample_uniform_points(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.rand(*shape, 2, dtype=like.dtype, device=like.device)


@dataclass
class MaskPointSampling:
    """The settings that `SampledMaskCost` and `SampledMaskTerm` share and document."""

    weight: float = 5.0
    dice_share: float = 1.0
    points: int = 12544
    _: KW_ONLY
    cells_per_point: int | None = None
    at_edges: str = "zeros"
    nearest_targets: bool = False

    def __post_init__(self) -> None:
        self.sample_points = _sample_uniform_points  # Parity checks replace it with fixed points.

    def _get_point_count(self, feature_map: Tensor) -> int:
        if self.cells_per_point is None:
            return self.points
        height, width = feature_map.shape[-2:]
        return max(height, height * width // self.cells_per_point)

    def _sample_targets(self, masks: TargetMasks, points: Tensor) -> Tensor:
        return (
            masks.sample_nearest(points) if self.nearest_targets else masks.sample_bilinear(points)
        )


@TASK_UTILS.register_module()
class SampledMaskCost(MaskPointSampling):
    """The cross-entropy and dice match cost of masks, at random points.

    An image's queries share their points, so only the pixel features are sampled, and no full
    mask is computed.

    Args:
        weight: The factor of this cost in the total cost.
        dice_share: The factor of the dice cost, relative to the cross-entropy.
        points: The number of points per image.
        cells_per_point: Use one point for this many pixels of a predicted mask, instead of `points`.
        at_edges: The padding mode for sampling predicted masks: 'zeros' or 'border'.
        nearest_targets: Sample target masks at the nearest pixel, instead of bilinearly.
    """

    def batched(self, predictions: PredictionSet, targets: Targets) -> Tensor:
        (embeddings, pixel_features, biases), target_masks = _get_masks(predictions, targets)
        point_count = self._get_point_count(pixel_features[0])
        points = self.sample_points((embeddings.shape[1], point_count), embeddings)
        point_features = [
            sample_feature_maps(features, points, self.at_edges).to(features.dtype)
            for features in pixel_features
        ]
        point_targets = self._sample_targets(target_masks, points[:, None])
        costs = []
        for layer_index, layer_embeddings in enumerate(embeddings):
            features = point_features[layer_index % len(point_features)]
            logits = compute_mask_logits(layer_embeddings, features).to(point_targets.dtype)
            if biases is not None:
                logits = logits + biases[layer_index]
            logits = logits.mT  # (batch, points, queries)
            probabilities = logits.sigmoid()
            with disable_autocast(logits):
                positive_logit_sums = point_targets @ logits
                intersection = point_targets @ probabilities
            softplus_sums = F.softplus(logits).sum(1, keepdim=True)
            cross_entropy = (softplus_sums - positive_logit_sums) / point_count
            dice_loss = compute_dice_loss(
                intersection, probabilities.sum(1, keepdim=True), point_targets.sum(2, keepdim=True)
            )
            costs.append(cross_entropy + self.dice_share * dice_loss)
        return torch.stack(costs)


@TASK_UTILS.register_module()
@dataclass
class SampledMaskTerm(MaskPointSampling):
    """The cross-entropy and dice loss of matched queries' masks, mostly at uncertain points.

    Args:
        weight: The factor of this term in the total loss.
        dice_share: The factor of the dice loss, relative to the cross-entropy.
        points: The number of points per mask.
        candidates: The oversampling ratio: the number of candidate points per point used.
        unsure_share: The fraction of the points that are the most uncertain candidates. The others
            are uniformly random.
        name: The term's key in the log.
        cells_per_point: Use one point for this many pixels of a predicted mask, instead of `points`.
        at_edges: The padding mode for sampling predicted masks: 'zeros' or 'border'.
        nearest_targets: Sample target masks at the nearest pixel, instead of bilinearly.
    """

    candidates: int = 3
    unsure_share: float = 0.75
    name: str = "loss_mask"

    @torch.no_grad()
    def _select_points(self, mask_logits: Tensor) -> Tensor:
        """Return (masks, points, 2) points for (masks, 1, height, width) `mask_logits`."""
        mask_count = len(mask_logits)
        point_count = self._get_point_count(mask_logits)
        uncertain_count = int(self.unsure_share * point_count)
        candidates = self.sample_points((mask_count, self.candidates * point_count), mask_logits)
        certainty = sample_feature_maps(mask_logits, candidates, self.at_edges)[:, 0].abs()
        uncertain_indices = certainty.topk(uncertain_count, largest=False, sorted=False).indices
        random_points = self.sample_points((mask_count, point_count - uncertain_count), mask_logits)
        return torch.cat([gather_rows(candidates, uncertain_indices), random_points], 1)

    def compute_components(self, pairs: Pairs) -> Tensor:
        """Return the cross-entropy and the dice loss, as (layers, 2)."""
        predicted_masks, target_masks = _get_masks(pairs.predictions, pairs.targets)
        matched_masks = predicted_masks.map_tensors(
            lambda tensor: gather_rows(tensor, pairs.queries)
        )
        slot_shape = pairs.queries.shape[1:]
        layer_losses = []
        for (
            layer_logits
        ) in matched_masks.compute_layer_logits():  # One at a time bounds the memory.
            mask_logits = layer_logits.to(matched_masks.embeddings.dtype).flatten(0, 1)[:, None]
            points = self._select_points(mask_logits)
            logits = sample_feature_maps(mask_logits, points, self.at_edges).view(*slot_shape, -1)
            targets = self._sample_targets(target_masks, points.unflatten(0, slot_shape))
            probabilities = logits.sigmoid()
            cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            cross_entropy = cross_entropy.mean(2)
            intersection = (probabilities * targets).sum(2)
            dice_loss = compute_dice_loss(intersection, probabilities.sum(2), targets.sum(2))
            layer_losses.append(torch.stack([cross_entropy, dice_loss]))
        components = torch.stack(layer_losses).unbind(1)
        sums = [pairs.over_targets(component) for component in components]
        return torch.stack(sums, 1) / pairs.normaliser

    def __call__(self, pairs: Pairs) -> Tensor:
        cross_entropy, dice_loss = self.compute_components(pairs).unbind(1)
        return cross_entropy + self.dice_share * dice_loss
