"""The Hungarian assigner."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import AssignResult
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from ..errors import InputError
from ..ops.assignment import ASSIGNMENT_BACKENDS, solve_assignment
from ..ops.precision import disable_autocast, upcast_to_fp32
from .costs import compute_weighted_cost
from .prediction_sets import PredictionSet
from .targets import Targets

DEFORMABLE_COSTS = (
    {"type": "mmdet.FocalLossCost", "weight": 2.0},
    {"type": "mmdet.BBoxL1Cost", "weight": 5.0, "box_format": "xywh"},
    {"type": "mmdet.IoUCost", "weight": 2.0, "iou_mode": "giou"},
)


@TASK_UTILS.register_module()
class BatchedHungarianAssigner:
    """Matches the targets of every layer and image to queries, at the lowest total cost.

    Args:
        match_costs: The configs of MMDetection's match costs, or of any `BatchedCost`. The default
            is Deformable DETR's.
        backend: 'triton' solves on the GPU, and 'scipy' on the host. 'auto' selects Triton where it
            runs and agrees with SciPy.
    """

    def __init__(
        self, match_costs: Sequence[dict] | dict = DEFORMABLE_COSTS, backend: str = "auto"
    ) -> None:
        if backend not in ("auto", *ASSIGNMENT_BACKENDS):
            raise InputError(f"backend must be 'auto', 'triton' or 'scipy', not {backend!r}.")
        self.backend = backend
        configs = [match_costs] if isinstance(match_costs, dict) else match_costs
        self.match_costs = [TASK_UTILS.build(dict(config)) for config in configs]

    @torch.no_grad()
    def compute_costs(self, predictions: PredictionSet, targets: Targets) -> Tensor:
        """Return (layers · groups, batch, slots, queries per group) costs, without a host sync."""
        predictions = predictions.prepare_for_loss()
        targets = predictions.adapt_targets(targets)
        first_cost, *other_costs = (
            compute_weighted_cost(match_cost, predictions, targets)
            for match_cost in self.match_costs
        )
        total_cost = sum(other_costs, first_cost)
        return total_cost.unflatten(3, (predictions.groups, -1)).movedim(3, 1).flatten(0, 1)

    def solve(self, costs: Sequence[Tensor], target_counts: Tensor) -> Tensor:
        """Return each target's query index, as (layers of all `costs`, batch, slots).

        `target_counts` has each image's number of targets, on the same device. Empty slots get -1,
        as do the unmatched targets of an image that has more targets than queries.
        """
        return torch.cat([solve_assignment(cost, target_counts, self.backend) for cost in costs])

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        img_meta: dict | None = None,
        **_: Any,
    ) -> AssignResult:
        """Match one image and layer, for MMDetection's heads. Any of its match costs works here."""
        labels = gt_instances.labels
        target_count = len(labels)
        # Each query's 1-based target index. Unmatched targets are written to the extra last entry.
        target_indices = labels.new_zeros(len(pred_instances) + 1, dtype=torch.long)
        if target_count and len(pred_instances):
            fp32_instances = InstanceData(
                **{name: upcast_to_fp32(tensor) for name, tensor in pred_instances.items()}
            )
            with torch.no_grad(), disable_autocast(labels):
                costs = [cost(fp32_instances, gt_instances, img_meta) for cost in self.match_costs]
            total_cost = torch.stack(costs).sum(0).T[None, None]
            target_counts = target_indices.new_full((1,), target_count)
            query_indices = self.solve([total_cost], target_counts)[0, 0]
            target_indices[query_indices] = torch.arange(1, target_count + 1, device=labels.device)
        target_indices = target_indices[:-1]
        assigned_labels = F.pad(labels.long(), (1, 0), value=-1)[target_indices]
        return AssignResult(target_count, target_indices, None, assigned_labels)
