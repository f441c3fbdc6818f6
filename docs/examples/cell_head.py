"""A custom head: every position of the feature maps predicts one object."""

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import nn

from detr_plugins import pack_targets


@MODELS.register_module()
class CellHead(nn.Module):
    """A linear classifier and a linear box regressor, trained with a set-prediction loss.

    Args:
        num_classes: The number of object classes.
        loss: The config of a `SetPredictionLoss`.
        width: The number of channels of the feature maps.
        train_cfg: Unused. MMDetection's detectors pass it to every head.
        test_cfg: Unused. MMDetection's detectors pass it to every head.
    """

    def __init__(self, num_classes, loss, width=256, train_cfg=None, test_cfg=None):
        super().__init__()
        self.classes = nn.Linear(width, num_classes)
        self.boxes = nn.Linear(width, 4)
        nn.init.constant_(self.classes.bias, -4.6)  # An initial probability of 0.01.
        self.criterion = MODELS.build(loss)

    def forward(self, feature_maps):
        tokens = torch.cat([level.flatten(2).transpose(1, 2) for level in feature_maps], 1)
        return self.classes(tokens), self.boxes(tokens).sigmoid()

    def loss(self, feature_maps, samples):
        logits, boxes = self(feature_maps)
        return self.criterion(logits, boxes, pack_targets(samples))

    def predict(self, feature_maps, samples, rescale=True):
        results = []
        for logits, boxes, sample in zip(*self(feature_maps), samples, strict=True):
            scores, labels = logits.sigmoid().max(1)
            height, width = sample.ori_shape if rescale else sample.img_shape
            xyxy_boxes = bbox_cxcywh_to_xyxy(boxes) * boxes.new_tensor([width, height] * 2)
            detections = InstanceData(bboxes=xyxy_boxes, scores=scores, labels=labels)
            results.append(detections[scores.argsort(descending=True)[:100]])
        return results
