"""Conversions between MMDetection's data samples and tensors."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from ..heads.box_head import Detections
from ..matching.targets import EMPTY_SLOT_COORDINATE, Targets
from ..ops.boxes import xyxy_to_cxcywh
from ..ops.precision import upcast_to_fp32
from ..structures.detections import INSTANCE_OFFSET, ImageDetections


def pack_targets(samples: Sequence[DetDataSample], slots: int = 1) -> Targets:
    """Stack the ground truth of a batch into the padded tensors that `SetPredictionLoss` takes.

    The boxes become cx, cy, w, h, relative to the unpadded image.

    Args:
        samples: One data sample for each image, with `img_shape` and with `gt_instances` that
            hold `labels` and xyxy `bboxes` in pixels.
        slots: The minimum number of targets that each image is padded to. It grows to the
            largest number of targets in an image.
    """
    instances = [sample.gt_instances for sample in samples]
    pixel_boxes = [get_box_tensor(instance.bboxes) for instance in instances]
    targets = Targets.stack([instance.labels for instance in instances], pixel_boxes, slots)
    sizes = [(sample.img_shape[1], sample.img_shape[0]) * 2 for sample in samples]
    boxes = xyxy_to_cxcywh(targets.boxes / targets.boxes.new_tensor(sizes)[:, None])
    return targets._replace(boxes=boxes.where(targets.valid[..., None], EMPTY_SLOT_COORDINATE))


def check_targets(targets: Targets, samples: Sequence[DetDataSample], num_classes: int) -> None:
    """Raise `ValueError` for the first target with an out-of-range label or a malformed box."""
    is_invalid = (targets.labels < 0) | (targets.labels >= num_classes)
    is_invalid |= ~(targets.boxes.isfinite().all(-1) & (targets.boxes[..., 2:] >= 0).all(-1))
    if is_invalid.any():
        image_index, slot = is_invalid.nonzero()[0].tolist()
        sample = samples[image_index]
        label = int(sample.gt_instances.labels[slot])
        box = get_box_tensor(sample.gt_instances.bboxes)[slot].tolist()
        raise ValueError(
            f"Image {sample.get('img_path', image_index)} has a target with label {label} and "
            f"xyxy box {box}. The head has {num_classes} classes, and boxes need x1 <= x2 and "
            "y1 <= y2."
        )


def get_image_sizes(samples: Sequence[DetDataSample] | None, images: Tensor) -> Tensor | None:
    """Return the (batch, 2) unpadded heights and widths, or None if no image is padded."""
    sizes = [tuple(sample.img_shape[:2]) for sample in samples or ()]
    if all(size == images.shape[2:] for size in sizes):
        return None
    return torch.tensor(sizes, device=images.device)


def group_by_padded_size(samples: Sequence[DetDataSample]) -> dict[tuple[int, int], list[int]]:
    """Group the sample indices by the size that each image would be padded to in a batch of one."""
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        height, width = sample.get("pad_shape", sample.img_shape)[:2]
        groups[height, width].append(index)
    return groups


def get_output_size(sample: DetDataSample, rescale: bool) -> tuple[float, float]:
    """Return the original image's height and width if `rescale`, and else the resized image's."""
    height, width = sample.img_shape[:2]
    scale_x, scale_y = sample.get("scale_factor", (1, 1))[:2] if rescale else (1, 1)
    return height / scale_y, width / scale_x


def attach_detections(
    detections: Detections, samples: Sequence[DetDataSample], rescale: bool = True
) -> None:
    """Set each sample's `pred_instances`, with the relative xyxy boxes converted to pixels."""
    for sample, scores, labels, boxes, queries in zip(samples, *detections, strict=True):
        height, width = get_output_size(sample, rescale)
        corners_xy = [boxes[:, 0::2] * width, boxes[:, 1::2] * height]
        pixel_boxes = torch.stack(corners_xy, -1).flatten(1)
        sample.pred_instances = InstanceData(
            bboxes=pixel_boxes, scores=scores, labels=labels, queries=queries
        )


def extract_detections(sample: DetDataSample | dict, with_masks: bool = True) -> ImageDetections:
    """Copy `pred_instances` to NumPy. mmengine passes samples to a metric as dictionaries."""
    instances = sample.get("pred_instances")
    if instances is None:  # A panoptic model may predict only its segment map.
        return ImageDetections(np.empty((0, 4)), np.empty(0, int), np.empty(0))
    masks = instances.get("masks") if with_masks else None
    return ImageDetections(
        boxes=upcast_to_fp32(instances.get("bboxes")).numpy(force=True),
        labels=instances.get("labels").numpy(force=True),
        scores=upcast_to_fp32(instances.get("scores")).numpy(force=True),
        masks=list(masks.numpy(force=True)) if isinstance(masks, Tensor) else masks,
    )


def extract_segments(sample: DetDataSample | dict, class_count: int) -> np.ndarray | None:
    """Return the panoptic map as label + 1000·instance, with -1 for void, if the sample has one."""
    panoptic = sample.get("pred_panoptic_seg")
    if panoptic is None:
        return None
    segment_ids = panoptic.get("sem_seg")[0].numpy(force=True)
    return np.where(segment_ids % INSTANCE_OFFSET < class_count, segment_ids, -1)
