"""Denoising queries: noised copies of the targets, which the decoder learns to reconstruct."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.tokens import Queries
from ..matching.prediction_sets import DenoisingTargets, QueryLayout
from ..matching.targets import Targets
from ..ops.boxes import clamp_probability, cxcywh_to_xyxy, xyxy_to_cxcywh


class NoisedQueries(NamedTuple):
    """A fixed number of slots, of which each batch uses the first few groups."""

    content: Tensor  # (batch, slots, embed_dim)
    boxes: Tensor  # (batch, slots, 4)
    group_indices: Tensor  # (slots,)
    denoising_targets: DenoisingTargets

    def prepend_to(self, queries: Queries) -> Queries:
        """Put these before the matching `queries`. They may attend to the first group of those."""
        if queries.anchors is None:
            raise ValueError("denoising needs queries with anchors, and LearnedQueries have none.")
        slot_count = len(self.group_indices)
        query_count = queries.content.shape[1]
        group_count = queries.layout.groups
        content = torch.cat([self.content, queries.content], 1)
        anchors = torch.cat([self.boxes[..., : queries.anchors.shape[-1]], queries.anchors], 1)
        position = queries.position
        if position is not None:
            position = F.pad(position, (0, 0, slot_count, 0))

        # Denoising groups count up from 0, and matching groups down from -1.
        query_indices = torch.arange(query_count, device=self.group_indices.device)
        groups = torch.cat([self.group_indices, -1 - query_indices * group_count // query_count])
        is_same_group = groups[:, None] == groups
        attention_mask = is_same_group | ((groups[:, None] >= 0) & (groups == -1))
        layout = QueryLayout(slot_count, group_count, attention_mask, self.denoising_targets)
        return Queries(content, position, anchors, queries.head_state, layout)


class _Grouping(NamedTuple):
    """The arguments of `DenoisingQueries` that decide the number of groups."""

    groups: int
    budget: int | None
    groups_if_empty: int
    groups_if_crowded: int

    def compute_capacity(self, target_slots: int) -> int:
        """Return the number of slots for positive queries, which depends on shapes only."""
        if self.budget is None:
            return self.groups * target_slots
        return max(self.budget, target_slots)

    def count_active_groups(self, targets: Targets) -> Tensor:
        max_target_count = targets.valid.sum(1).amax()
        if self.budget is None:
            return torch.where(max_target_count > 0, self.groups, self.groups_if_empty)
        groups_in_budget = self.budget // max_target_count.clamp(min=1)
        group_count = groups_in_budget.clamp(min=self.groups_if_crowded)
        return torch.where(max_target_count > 0, group_count, self.groups_if_empty)


class _TargetNoise(nn.Module):
    def __init__(
        self,
        num_logits: int,
        label_noise: float,
        box_noise: float,
        perturbs_xyxy: bool,
        mirrored: bool,
    ) -> None:
        super().__init__()
        self.num_logits = num_logits
        self.label_noise = label_noise
        self.box_noise = box_noise
        self.perturbs_xyxy = perturbs_xyxy
        self.mirrored = mirrored

    def forward(self, targets: Targets, is_negative: Tensor) -> tuple[Tensor, Tensor]:
        """Return each slot's noised label and box."""
        boxes = targets.boxes
        sizes = boxes[..., 2:]
        # Per slot: whether to replace the label, the new label, four magnitudes and four signs.
        noise = torch.rand(*targets.labels.shape, 10, device=boxes.device, dtype=boxes.dtype)
        random_labels = (noise[..., 1] * self.num_logits).long().clamp(max=self.num_logits - 1)
        labels = torch.where(noise[..., 0] < self.label_noise, random_labels, targets.labels)
        signs = torch.where(noise[..., 6:] < 0.5, -1, 1)
        offsets = signs * (noise[..., 2:6] + is_negative[:, None]) * self.box_noise
        if not self.perturbs_xyxy:
            return labels, boxes + offsets * torch.cat([sizes / 2, sizes], -1)
        xyxy_boxes = cxcywh_to_xyxy(boxes) + offsets * sizes.repeat(1, 1, 2) / 2
        noised_boxes = xyxy_to_cxcywh(xyxy_boxes.clamp(0, 1))
        return labels, noised_boxes.abs() if self.mirrored else noised_boxes


@MODELS.register_module()
class DenoisingQueries(nn.Module):
    """Generates denoising queries from a batch's targets. The defaults are DN-DETR's.

    Args:
        width: The embedding dimension. The detector supplies it.
        num_rows: The number of class logits, and so of label embeddings. The detector supplies it.
        groups: The number of noised copies of the targets. Each is padded to the batch's largest
            target count.
        budget: Instead of `groups`, use as many groups as fit in this many positive queries.
        contrastive: Use DINO's contrastive denoising. Noise moves xyxy coordinates instead of centers
            and sizes, and each group has a second, noisier copy that trains as background.
        label_noise: The probability that a label is replaced by a random one.
        box_noise: The maximum displacement of a positive query's center or edges, in half box sizes.
        indicator: End each content vector with a 1, which marks a denoising query.
        groups_if_empty: The number of groups in a batch without targets.
        groups_if_crowded: The number of groups if an image has more targets than `budget`.
        padding: All four box coordinates of the slots that an image does not fill; by default 0.5.
            Those slots train as background if this is set, or with `contrastive`.
        padding_row: Give those slots an extra label embedding, which is zero and never trains.
        mirrored: Take the absolute value of a size that noise makes negative, instead of zero.
        logit_floor: The `eps` of the inverse sigmoid through which the papers pass noised boxes.
        local_groups: Normalize the losses by the matching losses' normalizer times this rank's
            number of groups.
    """

    class_tables = ("labels",)
    compiled_methods = ("forward",)

    def __init__(
        self,
        width: int,
        num_rows: int,
        groups: int = 5,
        budget: int | None = None,
        contrastive: bool = False,
        label_noise: float = 0.2,
        box_noise: float = 0.4,
        indicator: bool = True,
        groups_if_empty: int = 0,
        groups_if_crowded: int = 1,
        padding: float | None = None,
        padding_row: bool = False,
        mirrored: bool = False,
        logit_floor: float = 1e-3,
        local_groups: bool = False,
    ) -> None:
        super().__init__()
        self.grouping = _Grouping(groups, budget, groups_if_empty, groups_if_crowded)
        self.noise = _TargetNoise(num_rows, label_noise, box_noise, contrastive, mirrored)
        self.contrastive = contrastive
        self.local_groups = local_groups
        self.indicator = indicator
        self.padding_row = padding_row
        self.logit_floor = logit_floor
        self.padding = 0.5 if padding is None else padding
        self.trains_on_padding = contrastive or padding is not None
        label_embeddings = torch.randn(num_rows, width - 1 if indicator else width)
        self.labels = nn.Parameter(F.pad(label_embeddings, (0, 0, 0, int(padding_row))))

    def count_positives(self, targets: Targets) -> Tensor:
        """Return this rank's number of positive denoising queries."""
        return (targets.valid.sum() * self.grouping.count_active_groups(targets)).float()

    def compute_normalizer(
        self, targets: Targets, mean_target_count: Tensor, mean_positive_count: Tensor
    ) -> Tensor:
        """Return the divisor of the denoising losses. DINO averages it over the ranks; DN-DETR does not."""
        if self.local_groups:
            group_count = self.grouping.count_active_groups(targets)
            return mean_target_count.clamp(min=1) * group_count.clamp(min=1)
        positive_count = mean_positive_count if self.contrastive else self.count_positives(targets)
        return positive_count.clamp(min=1)

    def forward(self, targets: Targets) -> NoisedQueries:
        batch_size, target_slots = targets.labels.shape
        copies_per_group = 2 if self.contrastive else 1
        slot_count = copies_per_group * self.grouping.compute_capacity(target_slots)
        slots = torch.arange(slot_count, device=targets.labels.device)
        max_target_count = targets.valid.sum(1).amax().clamp(min=1)
        group_indices = slots // (copies_per_group * max_target_count)
        is_negative = slots // max_target_count % copies_per_group == 1
        is_active = group_indices < self.grouping.count_active_groups(targets)
        slot_targets = targets.gather_slots((slots % max_target_count).expand(batch_size, -1))
        has_target = slot_targets.valid & is_active

        labels, boxes = self.noise(slot_targets, is_negative)
        indicator_padding = 0, int(self.indicator)
        content = F.pad(F.embedding(labels, self.labels), indicator_padding, value=1.0)
        padding_content = (
            F.pad(self.labels[-1].detach(), indicator_padding) if self.padding_row else 0
        )
        content = torch.where(has_target[..., None], content, padding_content)
        boxes = torch.where(has_target[..., None], boxes, self.padding)
        boxes = clamp_probability(boxes, self.logit_floor)

        class_loss_mask = is_active.expand(batch_size, -1) if self.trains_on_padding else has_target
        positive_targets = slot_targets._replace(valid=has_target & ~is_negative)
        denoising_targets = DenoisingTargets(positive_targets, class_loss_mask)
        return NoisedQueries(content, boxes, group_indices, denoising_targets)
