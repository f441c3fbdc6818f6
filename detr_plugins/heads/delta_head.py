"""Dynamic DETR's head, which regresses R-CNN box deltas."""

import torch
from mmdet.registry import MODELS
from torch import Tensor

from .box_head import BoxClassHead

MAX_LOG_SCALE = 4.135  # ln(1000 / 16), as in the R-CNNs


@MODELS.register_module()
class DeltaBoxHead(BoxClassHead):
    """A `BoxClassHead` that shifts and scales each anchor box in proportion to its size.

    Offsets to logits could not change a whole-image anchor, whose size logits are saturated.
    """

    def locate(
        self, states: Tensor, anchors: Tensor | None, copy: int, logit_floor: float | None = None
    ) -> Tensor:
        if anchors is None or anchors.shape[-1] != 4:
            raise ValueError("DeltaBoxHead needs queries with anchor boxes.")
        offsets, log_scales = self.regressors[0 if self.shared else copy](states).chunk(2, -1)
        centers, sizes = anchors.chunk(2, -1)
        scaled_sizes = sizes * log_scales.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        return torch.cat([centers + offsets * sizes / 2, scaled_sizes], -1)
