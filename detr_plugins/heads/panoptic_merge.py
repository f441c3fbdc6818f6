"""The authors' rules for merging overlapping masks into one panoptic segmentation.

Both functions return a map of segment ids, with -1 for void, and the index of each segment's mask.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_SEGMENT_AREA = 5  # In pixels, for DETR.
MIN_ASSIGNED_FRACTION = 0.8  # A segment's assigned area over its mask's area, for Mask DINO.


def merge_masks_by_logit(
    masks: Tensor,
    labels: Tensor,
    is_thing: Tensor,
    input_size: tuple[int, int],
    original_size: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """Apply DETR's rule: each pixel goes to the highest of the (n, height, width) logits `masks`.

    Masks are compared at `input_size`, and the result has `original_size`.
    """
    kept_indices = torch.arange(len(masks), device=masks.device)
    if len(kept_indices):
        masks = F.interpolate(masks[None], input_size, mode="bilinear", align_corners=False)[0]
        first_index_of_label = (labels[:, None] == labels).int().argmax(1)
        mask_segment_ids = torch.where(is_thing, kept_indices, first_index_of_label)
    while len(kept_indices):
        segment_ids = mask_segment_ids[masks[kept_indices].argmax(0)][None, None].float()
        segment_ids = F.interpolate(segment_ids, original_size, mode="nearest-exact")[0, 0].long()
        areas = torch.bincount(segment_ids.flatten(), minlength=len(kept_indices))
        is_large = areas >= MIN_SEGMENT_AREA
        if is_large.all():
            return segment_ids, kept_indices
        kept_indices = kept_indices[is_large]
        # Stuff masks of one class are merged in the first iteration only.
        mask_segment_ids = torch.arange(len(kept_indices), device=masks.device)
    return torch.full(original_size, -1, device=masks.device), kept_indices


def merge_masks_by_score(
    masks: Iterable[Tensor], scores: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Apply Mask DINO's rule: each pixel goes to the highest score times mask probability.

    `masks` yields logits of that `size`, one at a time. A mask that is assigned less than
    `MIN_ASSIGNED_FRACTION` of its area is dropped.
    """
    max_pixel_scores = scores.new_full(size, -1)
    mask_indices = torch.zeros_like(max_pixel_scores, dtype=torch.long)
    is_foreground = torch.zeros_like(max_pixel_scores, dtype=torch.bool)
    mask_areas = torch.zeros_like(scores)
    for index, (logits, score) in enumerate(zip(masks, scores, strict=True)):
        pixel_scores = score * logits.sigmoid()
        binary_mask = logits >= 0
        mask_areas[index] = binary_mask.sum()
        is_new_max = pixel_scores > max_pixel_scores
        max_pixel_scores = max_pixel_scores.maximum(pixel_scores)
        is_foreground = torch.where(is_new_max, binary_mask, is_foreground)
        mask_indices.masked_fill_(is_new_max, index)
    mask_count = len(scores)
    assigned_areas = torch.bincount(mask_indices.flatten(), minlength=mask_count)[:mask_count]
    visible_areas = torch.bincount(mask_indices[is_foreground], minlength=mask_count)[:mask_count]
    is_kept = (visible_areas > 0) & (assigned_areas >= MIN_ASSIGNED_FRACTION * mask_areas.double())
    mask_segment_ids = F.pad(torch.where(is_kept, is_kept.cumsum(0) - 1, -1), (0, 1), value=-1)
    segment_ids = mask_segment_ids[mask_indices.masked_fill(~is_foreground, -1)]
    return segment_ids, is_kept.nonzero()[:, 0]
