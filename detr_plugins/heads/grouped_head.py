"""RF-DETR's heads: one copy for all decoder layers, and one for each query group's proposals."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import MLP, FeedForward, LayerNorm2d, apply_grouped_linear
from ..layers.tokens import Memory
from ..matching.prediction_sets import MAIN_SET, DotProductMasks, PredictionSet
from ..ops.precision import upcast_to_fp32
from .box_head import BoxClassHead, TransformerOutput


def apply_box_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Shift cxcywh `boxes` in units of their size, and scale them. The result is not clipped."""
    centers, sizes = boxes.chunk(2, -1)
    return torch.cat([centers + deltas[..., :2] * sizes, sizes * deltas[..., 2:].exp()], -1)


def _flatten_groups(tensor: Tensor) -> Tensor:
    """Reshape (groups, batch, n, ·) to (batch, groups · n, ·)."""
    return tensor.transpose(0, 1).flatten(1, 2)


@MODELS.register_module()
class GroupedHead(BoxClassHead):
    """RF-DETR's head, for `GroupedQueries`. Copy 0 is the decoder's, and copy 1 + g is group g's.

    Args:
        num_classes: The number of object classes.
        width: The embedding dimension. The detector supplies it.
        copies: Unused, because `groups` sets the number of copies. The detector supplies it.
        groups: The number of query groups in training.
        **settings: Any other argument of `BoxClassHead`, except `shared`.
    """

    def __init__(
        self, num_classes: int, width: int = 256, copies: int = 2, groups: int = 13, **settings: Any
    ) -> None:
        super().__init__(num_classes, width, 1 + groups, shared=False, **settings)
        self.shared = True
        self.groups = groups

    def locate(
        self, states: Tensor, anchors: Tensor | None, copy: int, logit_floor: float | None = None
    ) -> Tensor:
        if anchors is None or anchors.shape[-1] != 4:
            raise ValueError("GroupedHead needs queries with anchor boxes.")
        return apply_box_deltas(anchors, self.regressors[0](states))

    def classify_by_group(self, states: Tensor) -> Tensor:
        """Classify the first groups' (groups, batch, n, embed_dim) `states`, each with its own copy."""
        return apply_grouped_linear(self.classifiers[1 : 1 + len(states)], states)

    def propose(self, states: Tensor, anchors: Tensor, memory: Memory) -> PredictionSet:
        """Predict proposals from (groups, batch, n, ·) `states` and `anchors`."""
        regressor_layers = [cast(MLP, mlp).layers for mlp in self.regressors[1 : 1 + len(states)]]
        *hidden_layers, output_layers = zip(*regressor_layers, strict=True)
        activation = cast(MLP, self.regressors[0]).activation
        x = states
        for group_layers in hidden_layers:
            x = activation(apply_grouped_linear(group_layers, x))
        boxes = apply_box_deltas(anchors, apply_grouped_linear(output_layers, x))
        logits = self.classify_by_group(states)
        return PredictionSet(_flatten_groups(logits), _flatten_groups(boxes))


class _DepthwiseConvBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.norm = LayerNorm2d(channels, 1e-6)
        self.pointwise = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.pointwise(self.norm(self.depthwise(x)).movedim(1, 3))
        return x + F.gelu(hidden).movedim(3, 1)


@MODELS.register_module()
class GroupedMaskHead(GroupedHead):
    """A `GroupedHead` with masks. One convolutional block per decoder layer refines the mask features.

    Args:
        num_classes: The number of object classes.
        width: The embedding dimension. The detector supplies it.
        copies: The number of decoder layers plus one. The detector supplies it.
        **settings: Any other argument of `GroupedHead`.
    """

    def __init__(
        self, num_classes: int, width: int = 256, copies: int = 2, **settings: Any
    ) -> None:
        super().__init__(num_classes, width, copies, **settings)
        self.blocks = nn.ModuleList(_DepthwiseConvBlock(width) for _ in range(copies - 1))
        self.query_norm = nn.LayerNorm(width)
        self.query_block = FeedForward(width, 4 * width, "gelu")
        self.query_projection = nn.Linear(width, width)
        self.pixel_projection = nn.Linear(width, width)
        self.mask_bias = nn.Parameter(torch.zeros(1))

    def _predict_masks(self, states: Tensor, pixel_features: list[Tensor]) -> DotProductMasks:
        embeddings = self.query_projection(states + self.query_block(self.query_norm(states)))
        # e · (W f + b) = Wᵀe · f + e · b, so the few queries are projected instead of the many pixels.
        projection = self.pixel_projection
        biases = upcast_to_fp32(embeddings * projection.bias).sum(-1, keepdim=True) + self.mask_bias
        return DotProductMasks(embeddings @ projection.weight, tuple(pixel_features), biases)

    def propose(self, states: Tensor, anchors: Tensor, memory: Memory) -> PredictionSet:
        if memory.pixels is None:
            raise ValueError("GroupedMaskHead needs a transformer with a pixel_decoder.")
        masks = self._predict_masks(_flatten_groups(states), [memory.pixels])
        return super().propose(states, anchors, memory)._replace(masks=masks)

    def predict_sets(self, decoded: TransformerOutput, last_only: bool) -> dict[str, PredictionSet]:
        pixel_features = [cast(Tensor, decoded.memory.pixels)]
        for block in self.blocks:
            pixel_features.append(block(pixel_features[-1]))
        first_layer = len(decoded.layers) - 1 if last_only else 0
        states = torch.stack([layer.content for layer in decoded.layers[first_layer:]])
        masks = self._predict_masks(states, pixel_features[1 + first_layer :])
        return {MAIN_SET: self(decoded.layers, first_layer)._replace(masks=masks)}
