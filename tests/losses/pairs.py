"""`Pairs` of one image, small enough to compute their losses by hand."""

import torch

from detr_plugins.matching.prediction_sets import PredictionSet
from detr_plugins.matching.schemes import Pairs
from detr_plugins.matching.targets import Targets

REFERENCE_BOX = [0.5, 0.5, 0.2, 0.4]
BIN_OFFSETS = torch.tensor([-1.0, -0.25, 0, 0.25, 1])


def make_pairs(edge_logits, logits, predicted_box, target_box, is_positive):
    """Give every query the same boxes, and normalize by 2. `edge_logits` are (layers, queries, 4, 5)."""
    shape = len(edge_logits), 1, edge_logits.shape[1], -1
    extras = {
        "edges": edge_logits.view(shape),
        "reference_boxes": torch.tensor(REFERENCE_BOX).expand(shape),
        "weighting_function": BIN_OFFSETS.expand(shape),
    }
    boxes = torch.tensor(predicted_box).expand(shape)
    predictions = PredictionSet(logits.view(shape), boxes, extras=extras)
    valid = torch.tensor([is_positive])
    targets = Targets(0 * valid, torch.tensor(target_box).expand(shape)[0], valid)
    return Pairs.from_query_targets(predictions, targets, torch.ones_like(valid), torch.tensor(2.0))
