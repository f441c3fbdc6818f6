"""Box geometry. Boxes are (..., 4) cx, cy, w, h, unless their name says xyxy."""

import torch
from torch import Tensor

MIN_AREA = 1e-12  # Of a union or an enclosing box. Only two boxes without area reach it.


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    center = boxes[..., :2]
    size = boxes[..., 2:].clamp(min=0)  # D-FINE's edges can cross.
    return torch.cat([center - size / 2, center + size / 2], -1)


def xyxy_to_cxcywh(xyxy: Tensor) -> Tensor:
    top_left = xyxy[..., :2]
    bottom_right = xyxy[..., 2:]
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def _compute_area(size: Tensor) -> Tensor:
    width, height = size.clamp(min=0).unbind(-1)
    return width * height  # The backward pass of prod() would synchronize with the host.


def compute_iou(
    boxes1: Tensor, boxes2: Tensor, generalized: bool = True, eps: float = 0.0
) -> Tensor:
    """Return the GIoU or IoU of boxes that broadcast. Some papers add `eps` to each divisor."""
    xyxy1 = cxcywh_to_xyxy(boxes1)
    xyxy2 = cxcywh_to_xyxy(boxes2)
    intersection = _compute_area(
        xyxy1[..., 2:].minimum(xyxy2[..., 2:]) - xyxy1[..., :2].maximum(xyxy2[..., :2])
    )
    union = _compute_area(boxes1[..., 2:]) + _compute_area(boxes2[..., 2:]) - intersection
    union = union.clamp(min=MIN_AREA)
    if not generalized:
        return intersection / (union + eps)
    enclosing_area = _compute_area(
        xyxy1[..., 2:].maximum(xyxy2[..., 2:]) - xyxy1[..., :2].minimum(xyxy2[..., :2])
    ).clamp(min=MIN_AREA)
    return intersection / (union + eps) - (enclosing_area - union) / (enclosing_area + eps)


def inverse_sigmoid(probability: Tensor, eps: float) -> Tensor:
    """Return the logit. `eps` bounds the numerator and the denominator, to keep it finite."""
    probability = probability.clamp(0, 1)
    return (probability.clamp(min=eps) / (1 - probability).clamp(min=eps)).log()


def clamp_probability(probability: Tensor, eps: float) -> Tensor:
    """Return `sigmoid(inverse_sigmoid(probability, eps))`, which keeps box sizes above zero."""
    clamped = probability.clamp(eps, 1.0)
    complement = (1 - probability).clamp(eps, 1.0)
    return clamped / (clamped + complement)
