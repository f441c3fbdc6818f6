"""A batch's ground truth, in tensors of a fixed shape."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..ops.indexing import gather_rows
from ..ops.point_sampling import sample_bordered_masks
from ..ops.precision import upcast_to_fp32

EMPTY_SLOT_COORDINATE = 0.5  # A valid box, which keeps the masked loss terms finite.


class TargetMasks(NamedTuple):
    """Masks at the padded input's size. Slots may share a plane, as denoising queries do."""

    planes: Tensor  # (n, height + 2, width + 2) uint8, with a border of zeros
    plane_indices: Tensor  # (batch, slots)

    def sample_bilinear(self, points: Tensor) -> Tensor:
        """Sample each slot's mask at (batch, slots or 1, points, 2), as (batch, slots, points)."""
        return sample_bordered_masks(self.planes, self.plane_indices, points)

    def sample_nearest(self, points: Tensor) -> Tensor:
        """Sample the pixel that contains each point, with the shapes of `sample_bilinear`."""
        plane_height, plane_width = self.planes.shape[1:]
        x = (points[..., 0] * (plane_width - 2)).long()
        y = (points[..., 1] * (plane_height - 2)).long()
        flat_indices = (self.plane_indices[..., None] * plane_height + y + 1) * plane_width + x + 1
        return self.planes.flatten()[flat_indices].to(points.dtype)


class Targets(NamedTuple):
    """The ground truth, padded to a number of slots. Each image's targets fill its first slots."""

    labels: Tensor  # (batch, slots) int64
    boxes: Tensor  # (batch, slots, 4): cxcywh, relative to the unpadded image
    valid: Tensor  # (batch, slots) bool
    masks: TargetMasks | None = None

    @classmethod
    def stack(cls, labels: Sequence[Tensor], boxes: Sequence[Tensor], slots: int = 1) -> "Targets":
        """Pad one tensor per image to `slots` slots, or to the largest target count if greater."""
        target_counts = [len(image_labels) for image_labels in labels]
        slot_count = max(slots, *target_counts)
        extra_slots = slot_count - max(target_counts)
        padded_labels = pad_sequence(list(labels), batch_first=True).long()
        padded_boxes = pad_sequence(
            list(boxes), batch_first=True, padding_value=EMPTY_SLOT_COORDINATE
        )
        valid = torch.arange(slot_count) < torch.tensor(target_counts)[:, None]
        return cls(
            F.pad(padded_labels, (0, extra_slots)),
            F.pad(
                upcast_to_fp32(padded_boxes), (0, 0, 0, extra_slots), value=EMPTY_SLOT_COORDINATE
            ),
            valid.to(padded_labels.device),
        )

    def gather_slots(self, slots: Tensor) -> "Targets":
        """Return the targets at the (batch, n) indices `slots`, which may repeat."""
        masks = self.masks
        if masks is not None:
            masks = TargetMasks(masks.planes, masks.plane_indices.gather(1, slots))
        labels = self.labels.gather(1, slots)
        valid = self.valid.gather(1, slots)
        return Targets(labels, gather_rows(self.boxes, slots), valid, masks)
