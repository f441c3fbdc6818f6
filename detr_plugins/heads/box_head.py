"""The head that predicts a class and a box for each query, and selects the detections."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import MLP, Float32Linear, init_zeros
from ..layers.tokens import Memory, Queries
from ..matching.prediction_sets import MAIN_SET, PredictionSet, stack_layers
from ..ops.boxes import cxcywh_to_xyxy, inverse_sigmoid
from ..ops.indexing import gather_rows
from .coco_categories import COCO_LOGIT_LAYOUTS


class TransformerOutput(NamedTuple):
    """The input of a head."""

    layers: list[Queries]  # Each decoder layer's output as `content`, with its input anchors.
    memory: Memory
    proposals: PredictionSet | None
    initial_queries: Queries  # The first layer's input.


class Detections(NamedTuple):
    """Each image's detections, by descending score."""

    scores: Tensor  # (batch, detections)
    labels: Tensor  # (batch, detections)
    xyxy_boxes: Tensor  # (batch, detections, 4), relative to the unpadded image and not clipped
    queries: Tensor  # (batch, detections): the index of each detection's query


@MODELS.register_module()
class BoxClassHead(nn.Module):
    """A linear classifier and a box regression MLP.

    Args:
        num_classes: The number of object classes.
        width: The embedding dimension. The detector supplies it.
        copies: The number of classifiers and regressors, unless `shared`: one per decoder layer, and
            a last one for proposals. The detector supplies it.
        scoring: 'sigmoid', or 'softmax' with an extra last logit for no-object.
        shared: Use one classifier and one regressor for all layers.
        size_bias: The first regressor's initial logit of widths and heights. Later copies initially
            keep their anchor's size. None keeps PyTorch's initialization.
        coco_rows: With COCO's number of classes, index the logits by category id, as the papers do.
        logit_floor: The `eps` of the inverse sigmoid, which keeps the anchors' logits finite. The
            detector supplies the transformer's.
        prior: With 'sigmoid', every class's initial probability. None keeps PyTorch's initialization.
        activation: The activation of the MLPs: 'relu', or DEIM's 'silu'.
        spare_rows: The number of extra logits after the classes'. Like COCO's unused logits, they
            take part in ranking proposals and give no detections. `rfdetr` adds one in fine-tuning.
    """

    rows: Tensor  # Each label's logit index.
    weighs_by_masks = False  # Whether a score is multiplied by its mask's mean probability.
    compiled_methods = ("forward",)

    def __init__(
        self,
        num_classes: int,
        width: int = 256,
        copies: int = 1,
        scoring: str = "sigmoid",
        shared: bool = True,
        size_bias: float | None = 0.0,
        coco_rows: bool = True,
        logit_floor: float = 1e-5,
        prior: float | None = 0.01,
        activation: str = "relu",
        spare_rows: int = 0,
    ) -> None:
        super().__init__()
        if scoring not in ("sigmoid", "softmax"):
            raise ValueError(f"scoring must be 'sigmoid' or 'softmax', not {scoring!r}.")
        self.num_classes = num_classes
        self.scoring = scoring
        self.shared = shared
        self.logit_floor = logit_floor
        num_logits = num_classes
        logit_indices = list(range(num_classes))
        if coco_rows and num_classes in COCO_LOGIT_LAYOUTS:
            num_logits, logit_indices = COCO_LOGIT_LAYOUTS[num_classes]
        self.num_logits = num_logits + spare_rows  # Without the no-object logit.
        self.register_buffer("rows", torch.tensor(logit_indices), persistent=False)

        classifier = Float32Linear(width, self.num_logits + (1 if scoring == "softmax" else 0))
        regressor_dims = [width, width, width, 4]
        regressor = MLP(regressor_dims, last_layer_type=Float32Linear, activation=activation)
        if scoring == "sigmoid" and prior is not None:
            nn.init.constant_(classifier.bias, math.log(prior / (1 - prior)))
        if size_bias is not None:
            init_zeros(regressor.last_layer)
        copy_count = 1 if shared else copies
        regressors = [deepcopy(regressor) for _ in range(copy_count)]
        if size_bias is not None:
            nn.init.constant_(regressors[0].last_layer.bias[2:], size_bias)
        self.classifiers = nn.ModuleList(deepcopy(classifier) for _ in range(copy_count))
        self.regressors = nn.ModuleList(regressors)

    @property
    def class_tables(self) -> list[str]:
        return [name for name, _ in self.classifiers.named_parameters("classifiers")]

    def classify(self, states: Tensor, copy: int) -> Tensor:
        """Return the class logits of the classifier with the index `copy`."""
        return self.classifiers[0 if self.shared else copy](states)

    def locate(
        self, states: Tensor, anchors: Tensor | None, copy: int, logit_floor: float | None = None
    ) -> Tensor:
        """Regress cxcywh boxes, as offsets to the anchors' logits. A point offsets only the center."""
        logits = self.regressors[0 if self.shared else copy](states)
        if anchors is not None:
            eps = self.logit_floor if logit_floor is None else logit_floor
            logits = logits + F.pad(inverse_sigmoid(anchors, eps), (0, 4 - anchors.shape[-1]))
        return logits.sigmoid()

    def forward(self, layers: Sequence[Queries], first_layer: int = 0) -> PredictionSet:
        """Predict from `TransformerOutput.layers`, starting at the index `first_layer`."""
        layers = layers[first_layer:]
        if self.shared and all(layer.anchors is layers[0].anchors for layer in layers):
            states = torch.stack([layer.content for layer in layers])
            logits = self.classify(states, 0)
            return PredictionSet(logits, self.locate(states, layers[0].anchors, 0))
        layer_predictions = [
            PredictionSet(
                self.classify(layer.content, copy), self.locate(layer.content, layer.anchors, copy)
            )
            for copy, layer in enumerate(layers, first_layer)
        ]
        return stack_layers(layer_predictions)

    def propose(self, states: Tensor, anchors: Tensor, memory: Memory) -> PredictionSet:
        """Predict proposals from the encoder's tokens, with the last copy."""
        logits = self.classify(states, -1)
        # With `logit_floor=0`, an invalid token's box logits are infinite, so its box cannot move.
        return PredictionSet(logits, self.locate(states, anchors, -1, logit_floor=0))

    def predict_sets(self, decoded: TransformerOutput, last_only: bool) -> dict[str, PredictionSet]:
        """Return every prediction set of the decoder's queries, the main set first."""
        first_layer = len(decoded.layers) - 1 if last_only else 0
        return {MAIN_SET: self(decoded.layers, first_layer)}

    def detect(self, logits: Tensor, boxes: Tensor, max_detections: int) -> Detections:
        """Select the highest-scoring detections from one layer's (batch, queries, ·) predictions."""
        if self.scoring == "softmax":  # One detection per query: its most probable object class.
            scores, labels = logits.softmax(-1).index_select(-1, self.rows).max(-1)
            scores, query_indices = scores.topk(torch.sym_min(max_detections, scores.shape[1]))
            labels = labels.gather(1, query_indices)
        else:
            scores = logits.index_select(-1, self.rows).sigmoid().flatten(1)
            scores, flat_indices = scores.topk(torch.sym_min(max_detections, scores.shape[1]))
            query_indices = flat_indices // self.num_classes
            labels = flat_indices % self.num_classes
        xyxy_boxes = cxcywh_to_xyxy(gather_rows(boxes, query_indices))
        return Detections(scores, labels, xyxy_boxes, query_indices)
