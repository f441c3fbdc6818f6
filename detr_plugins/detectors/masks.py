"""Conversions of masks between MMDetection's data samples and tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.structures import PixelData
from torch import Tensor

from ..heads.panoptic_merge import merge_masks_by_logit, merge_masks_by_score
from ..layers.basic import resize_feature_map
from ..matching.targets import TargetMasks
from ..ops.precision import upcast_to_fp32
from ..structures.detections import INSTANCE_OFFSET, OutputOptions, apply_mask_probability
from ..structures.rle import encode_dense_mask
from .samples import get_output_size

CLASS_TEMPERATURE = 0.06  # Of the softmax that scores Mask DINO's panoptic segments.


def get_mask_buffer_shape(images: Tensor, slot_count: int) -> tuple[int, int, int]:
    """Return the shape that holds one mask for each target slot, with a border of one pixel."""
    return len(images) * slot_count, images.shape[2] + 2, images.shape[3] + 2


def get_sample_masks(samples: Sequence[DetDataSample]) -> list[Tensor]:
    """Return each sample's (targets, height, width) masks, on the host."""
    if any("masks" not in sample.gt_instances for sample in samples):
        raise ValueError("This model trains on masks. Load them: LoadAnnotations(with_mask=True).")
    arrays = (sample.gt_instances.masks.to_ndarray() for sample in samples)
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]


def pack_masks(image_masks: Sequence[Tensor], planes: Tensor) -> TargetMasks:
    """Clear `planes`, a uint8 buffer of `get_mask_buffer_shape`, and copy each image's masks into it."""
    planes_by_image = planes.zero_().unflatten(0, (len(image_masks), -1))
    for image_planes, masks in zip(planes_by_image, image_masks, strict=True):
        count, height, width = masks.shape
        image_planes[:count, 1 : height + 1, 1 : width + 1] = masks.to(planes.device)
    plane_indices = torch.arange(len(planes), device=planes.device).view(len(image_masks), -1)
    return TargetMasks(planes, plane_indices)


class ImageMasks(NamedTuple):
    """Post-processes one image's mask logits into its sample. Each paper has its panoptic merge."""

    sample: DetDataSample
    compute_logits: Callable[[Tensor], Tensor]  # (n,) query indices -> (n, height, width)
    padded_size: Sequence[int]  # The height and width of the model's input.
    rescale: bool = True

    @property
    def output_size(self) -> tuple[int, int]:
        height, width = get_output_size(self.sample, self.rescale)
        return round(height), round(width)

    def _upsample_logits(self, query_indices: Tensor) -> Iterator[Tensor]:
        """Yield mask logits at `output_size`, one at a time to bound the memory.

        Each is resized to the padded input, cropped to the image, and resized again.
        """
        height, width = self.sample.img_shape[:2]
        for logits in self.compute_logits(query_indices):
            logits = upcast_to_fp32(logits)[None, None]
            logits = resize_feature_map(logits, self.padded_size, "bilinear")[..., :height, :width]
            yield resize_feature_map(logits, self.output_size, "bilinear")[0, 0]

    def attach_instances(
        self, is_instance: Tensor, rescore_by_mask: bool, output: OutputOptions
    ) -> None:
        """Add masks to `pred_instances`, and sort them by score.

        Args:
            is_instance: For each label, whether its detections are kept. Stuff is dropped.
            rescore_by_mask: Multiply each score by its mask's mean probability.
            output: The minimum score, and whether masks are RLE or dense.
        """
        instances = self.sample.pred_instances
        is_confident = instances.scores >= output.min_score  # Rescoring can only lower a score.
        device = is_confident.device
        instances = instances[is_confident & is_instance.to(device)[instances.labels]]

        rles = []
        dense_count = 0 if output.use_rle else len(instances)
        dense_masks = is_confident.new_empty(dense_count, *self.output_size)
        for index, logits in enumerate(self._upsample_logits(instances.queries)):
            mask = logits > 0
            if rescore_by_mask:
                probability_sum = logits.sigmoid_().mul_(mask).sum()
                area = mask.count_nonzero().to(logits)
                score = apply_mask_probability(instances.scores[index], probability_sum, area)
                instances.scores[index] = score.to(device)
            if output.use_rle:
                rles.append(encode_dense_mask(mask.T.contiguous().cpu().numpy().T))
            else:
                dense_masks[index] = mask

        order = instances.scores.argsort(descending=True, stable=True)
        instances = instances[order]
        instances.masks = [rles[index] for index in order] if output.use_rle else dense_masks[order]
        self.sample.pred_instances = instances

    def attach_segments_by_score(self, logits: Tensor, is_thing: Tensor, threshold: float) -> None:
        """Set `pred_panoptic_seg` by Mask DINO's merge, from (queries, classes) `logits`."""
        (query_indices,) = torch.where(logits.sigmoid().amax(1) > threshold)
        scores, labels = (logits[query_indices].sigmoid() / CLASS_TEMPERATURE).softmax(-1).max(-1)
        mask_logits = self._upsample_logits(query_indices)
        segment_map, kept = merge_masks_by_score(mask_logits, scores, self.output_size)
        self._attach_segments(segment_map, labels[kept], is_thing)

    def attach_segments_by_logit(
        self, logits: Tensor, logit_indices: Tensor, is_thing: Tensor, threshold: float
    ) -> None:
        """Set `pred_panoptic_seg` by DETR's merge, from (queries, num_logits) `logits`.

        A query is used if its best logit is in `logit_indices`, with a score above `threshold`.
        """
        scores, best_indices = logits.softmax(-1).max(-1)
        is_selected = (best_indices[:, None] == logit_indices) & (scores[:, None] > threshold)
        query_indices, labels = torch.where(is_selected)
        mask_logits = logits.new_zeros(0, 1, 1)
        if len(query_indices):
            mask_logits = self.compute_logits(query_indices).float()
        segment_map, kept = merge_masks_by_logit(
            mask_logits, labels, is_thing[labels], self.sample.img_shape[:2], self.output_size
        )
        self._attach_segments(segment_map, labels[kept], is_thing)

    def _attach_segments(self, segment_map: Tensor, labels: Tensor, is_thing: Tensor) -> None:
        """Store MMDetection's ids: label + 1000·instance, or the number of classes for void."""
        instance_ids = (
            torch.arange(1, len(labels) + 1, device=segment_map.device) * is_thing[labels]
        )
        segment_ids = F.pad(labels + INSTANCE_OFFSET * instance_ids, (0, 1), value=len(is_thing))
        self.sample.pred_panoptic_seg = PixelData(sem_seg=segment_ids[segment_map][None].int())
