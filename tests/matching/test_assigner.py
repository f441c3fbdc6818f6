import itertools

import pytest
import torch
from mmdet.models.task_modules import HungarianAssigner
from mmengine.structures import InstanceData

from detr_plugins import pack_targets
from detr_plugins.errors import InputError
from detr_plugins.matching.assigner import DEFORMABLE_COSTS, BatchedHungarianAssigner
from detr_plugins.matching.prediction_sets import PredictionSet
from detr_plugins.ops.boxes import cxcywh_to_xyxy

from ..support.models import make_batch

SOFTMAX_COSTS = [
    {"type": "ClassificationCost", "weight": 1.0},
    {"type": "BBoxL1Cost", "weight": 5.0},
    {"type": "IoUCost", "iou_mode": "iou", "weight": 2.0},
]


@pytest.mark.parametrize("match_costs", [list(DEFORMABLE_COSTS), SOFTMAX_COSTS])
@pytest.mark.parametrize("seed", range(4))
def test_solve_and_assign_match_mmdet_hungarian_assigner(match_costs, seed):
    torch.manual_seed(seed)
    target_counts = [0, 3, 14]  # The last image has more targets than there are queries.
    samples = make_batch([(90, 120)] * 3, target_counts, seed)["data_samples"]
    logits = torch.randn(2, 3, 10, 3)
    boxes = 0.2 + 0.5 * torch.rand(2, 3, 10, 4)
    assigner = BatchedHungarianAssigner(match_costs)
    mmdet_assigner = HungarianAssigner(match_costs)
    costs = assigner.compute_costs(PredictionSet(logits, boxes), pack_targets(samples, 20))
    matches = assigner.solve([costs], torch.tensor(target_counts))
    for layer, (image, sample) in itertools.product(range(2), enumerate(samples)):
        pixel_boxes = cxcywh_to_xyxy(boxes[layer, image]) * torch.tensor([120, 90] * 2)
        predictions = InstanceData(scores=logits[layer, image], bboxes=pixel_boxes)
        expected = mmdet_assigner.assign(predictions, sample.gt_instances, sample.metainfo)
        actual = assigner.assign(predictions, sample.gt_instances, sample.metainfo)
        assert actual.gt_inds.equal(expected.gt_inds)
        assert actual.labels.equal(expected.labels)
        query_indices = matches[layer, image].tolist()
        actual_pairs = {(query, target) for target, query in enumerate(query_indices) if query >= 0}
        target_numbers = expected.gt_inds.tolist()  # 1-based, with 0 for unmatched queries.
        expected_pairs = {
            (query, number - 1) for query, number in enumerate(target_numbers) if number
        }
        assert actual_pairs == expected_pairs


def test_unknown_or_unavailable_backend_is_rejected():
    with pytest.raises(InputError, match="not 'cuda'"):
        BatchedHungarianAssigner(backend="cuda")
    assigner = BatchedHungarianAssigner(backend="triton")
    with pytest.raises(InputError, match="cannot run on cpu"):
        assigner.solve([torch.ones(1, 1, 1, 1)], torch.tensor([1]))


def test_saturated_fp16_logits_and_nan_costs_are_matched():
    assigner = BatchedHungarianAssigner()
    targets = pack_targets(make_batch([(9, 9)], [1], classes=1)["data_samples"])
    target_counts = torch.tensor([1])
    logits = torch.tensor([-20.0, 20.0]).half().view(1, 1, 2, 1)
    boxes = torch.full((1, 1, 2, 4), 0.5).half()
    costs = assigner.compute_costs(PredictionSet(logits, boxes), targets)
    assert costs.dtype == torch.float32
    assert costs.isfinite().all()
    assert assigner.solve([costs], target_counts).item() == 1
    nan_costs = torch.tensor([torch.nan, 3.0]).view(1, 1, 1, 2)
    assert assigner.solve([nan_costs], target_counts).item() == 1
