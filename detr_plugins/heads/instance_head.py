"""Mask DINO's head: a class, a box and a mask for each query."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import MLP
from ..layers.tokens import Memory
from ..matching.prediction_sets import MAIN_SET, DotProductMasks, PredictionSet
from ..ops.precision import upcast_to_fp32
from .box_head import BoxClassHead, TransformerOutput


@MODELS.register_module()
class InstanceHead(BoxClassHead):
    """Mask DINO's head, shared by the encoder and all decoder layers. It needs a `pixel_decoder`.

    It holds the decoder's final norm, because the authors apply that again before classes and masks.

    Args:
        num_classes: The number of object classes.
        width: The embedding dimension. The detector supplies it.
        **settings: Any other argument of `BoxClassHead`, except `shared`.
    """

    compiled_methods = ("predict_sets",)
    weighs_by_masks = True

    def __init__(self, num_classes: int, width: int = 256, **settings: Any) -> None:
        super().__init__(num_classes, width, shared=True, **settings)
        self.norm = nn.LayerNorm(width)
        self.mask_embedding = MLP([width] * 4)

    def _predict_classes_and_masks(
        self, states: Tensor, boxes: Tensor, pixel_features: Tensor | None
    ) -> PredictionSet:
        if pixel_features is None:
            raise ValueError("InstanceHead needs a transformer with a pixel_decoder.")
        states = self.norm(upcast_to_fp32(states))
        masks = DotProductMasks(self.mask_embedding(states), (pixel_features,))
        return PredictionSet(self.classify(states, 0), boxes, masks=masks)

    def propose(self, states: Tensor, anchors: Tensor, memory: Memory) -> PredictionSet:
        boxes = self.locate(states, anchors, 0, logit_floor=0)
        return self._predict_classes_and_masks(states, boxes, memory.pixels)

    def predict_sets(self, decoded: TransformerOutput, last_only: bool) -> dict[str, PredictionSet]:
        """Predict from the decoder's input, and then from each layer's output."""
        initial_queries = decoded.initial_queries
        assert initial_queries.anchors is not None
        states = [] if last_only else [initial_queries.content]
        boxes = [] if last_only else [initial_queries.anchors]
        for layer in decoded.layers[-1 if last_only else 0 :]:
            states.append(self.norm(layer.content))
            boxes.append(self.locate(states[-1], layer.anchors, 0))
        predictions = self._predict_classes_and_masks(
            torch.stack(states), torch.stack(boxes), decoded.memory.pixels
        )
        return {MAIN_SET: predictions}
