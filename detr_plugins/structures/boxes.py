"""Box geometry, in pixels. A box is xyxy, unless its name says xywh, which is COCO's format."""

import numpy as np
from pycocotools import mask as mask_utils


def xywh_to_xyxy(xywh_boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) x, y, width, height to x1, y1, x2, y2."""
    return np.hstack([xywh_boxes[:, :2], xywh_boxes[:, :2] + xywh_boxes[:, 2:]])


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) x1, y1, x2, y2 to x, y, width, height, in float64 to avoid rounding."""
    boxes = boxes.astype(float)
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def get_bounding_xywh(points: np.ndarray) -> list[float]:
    """Return the bounding box of (n, 2) x and y."""
    return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]


def compute_iou(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over union of two sets of xyxy boxes."""
    is_crowd = [0] * len(other_boxes)
    iou = mask_utils.iou(xyxy_to_xywh(boxes), xyxy_to_xywh(other_boxes), is_crowd)
    return np.reshape(iou, (len(boxes), len(other_boxes)))
