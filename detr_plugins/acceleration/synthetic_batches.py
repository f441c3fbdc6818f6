"""Synthetic batches, for checks and benchmarks."""

from collections.abc import Sequence

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from torch import Tensor

from ..ops.boxes import cxcywh_to_xyxy


def make_synthetic_sample(
    size: tuple[int, int], labels: Sequence[int] | Tensor, boxes: Tensor
) -> DetDataSample:
    """Return a data sample with targets. `boxes` are cx, cy, w, h, from 0 to 1."""
    height, width = size
    sample = DetDataSample(
        metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
    )
    sample.gt_instances = InstanceData(
        bboxes=cxcywh_to_xyxy(boxes) * boxes.new_tensor([width, height] * 2),
        labels=torch.as_tensor(labels, dtype=torch.long),
    )
    return sample


def make_ellipse_masks(size: tuple[int, int], boxes: Tensor) -> BitmapMasks:
    """Return the ellipse inscribed in each box."""
    y, x = ((torch.arange(length, dtype=boxes.dtype) + 0.5) / length for length in size)
    center_x, center_y, width, height = boxes.T[..., None, None]
    is_inside = ((x - center_x) / width) ** 2 + ((y[:, None] - center_y) / height) ** 2 <= 0.25
    return BitmapMasks(is_inside.byte().numpy(), *size)


def make_synthetic_batch(
    sizes: Sequence[tuple[int, int]],
    box_counts: Sequence[int],
    seed: int = 0,
    num_classes: int = 1,
    with_masks: bool = False,
) -> dict[str, list]:
    """Return images of noise with random boxes, in the format of a data loader."""
    generator = torch.Generator().manual_seed(seed)
    images = [torch.randint(256, (3, *size), generator=generator).byte() for size in sizes]
    min_box = torch.tensor([0.3, 0.3, 0.1, 0.1])
    samples = []
    for size, box_count in zip(sizes, box_counts, strict=True):
        labels = torch.randint(num_classes, (box_count,), generator=generator)
        boxes = torch.rand(box_count, 4, generator=generator) * 0.3 + min_box
        sample = make_synthetic_sample(size, labels, boxes)
        if with_masks:
            sample.gt_instances.masks = make_ellipse_masks(size, boxes)
        samples.append(sample)
    return {"inputs": images, "data_samples": samples}
