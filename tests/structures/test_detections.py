"""Non-maximum suppression."""

import numpy as np
import torch
from torchvision.ops import nms

from detr_plugins.structures.detections import ImageDetections


def test_nms_over_several_blocks_equals_torchvision():
    rng = np.random.default_rng(0)
    xywh_boxes = np.hstack([rng.uniform(0, 200, (1300, 2)), rng.uniform(10, 40, (1300, 2))])
    detections = ImageDetections.from_xywh(xywh_boxes, np.zeros(1300, int), rng.random(1300))
    expected = nms(torch.tensor(detections.boxes), torch.tensor(detections.scores), 0.5)
    assert detections.compute_nms_indices(0.5).tolist() == sorted(expected.tolist())
