"""D-FINE's head: each layer refines a distribution over the offset of each edge of a fixed box."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..layers.basic import MLP, Float32Linear, init_zeros
from ..layers.tokens import Queries, arange_like
from ..matching.prediction_sets import MAIN_SET, PredictionSet, stack_layers
from ..ops.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from .box_head import BoxClassHead, TransformerOutput


@MODELS.register_module()
class DistributionHead(BoxClassHead):
    """D-FINE's head. It needs `DistributionRefinement`, and a query source that makes proposals.

    A query's `head_state` holds the first layer's preliminary box, the edges' logits, their
    probabilities, and the previous layer's output.

    A prediction set's extras are `edges` (4 · `bins` logits: left, top, right, bottom),
    `reference_boxes` (the boxes that they offset) and `weighting_function` (each bin's outward
    offset, in units of that box's size).

    Args:
        num_classes: The number of object classes.
        width: The embedding dimension. The detector supplies it.
        copies: The number of decoder layers plus one. The detector supplies it.
        bins: The number of bins in each edge's distribution: the authors' `reg_max` + 1.
        reach: The authors' `reg_scale`. The larger it is, the more bins lie near zero.
        quality_ranks: The number of each edge's largest probabilities from which the localization
            quality is estimated.
        quality_widths: The hidden dimensions of the MLP that estimates that quality.
        **settings: Any other argument of `BoxClassHead`, except `shared`.
    """

    def __init__(
        self,
        num_classes: int,
        width: int = 256,
        copies: int = 2,
        bins: int = 33,
        reach: float = 4.0,
        quality_ranks: int = 4,
        quality_widths: Sequence[int] = (64,),
        **settings: Any,
    ) -> None:
        super().__init__(num_classes, width, copies, shared=False, **settings)
        self.bins = bins
        self.quality_ranks = quality_ranks
        self.regressors = self.regressors[:2]  # For the preliminary box, and for proposals.
        layer_count = copies - 1
        activation = settings.get("activation", "relu")
        build_mlp = partial(MLP, last_layer_type=Float32Linear, activation=activation)
        self.edges = nn.ModuleList(build_mlp([width] * 3 + [4 * bins]) for _ in range(layer_count))
        quality_dims = [4 * (quality_ranks + 1), *quality_widths, 1]
        self.qualities = nn.ModuleList(
            build_mlp(quality_dims, first_layer_type=Float32Linear) for _ in range(layer_count)
        )
        for mlp in (*self.edges, *self.qualities):
            init_zeros(cast(MLP, mlp).last_layer)
        # Constants that the authors store with the weights.
        self.reach = nn.Parameter(torch.tensor([float(reach)]), requires_grad=False)
        self.half_limit = nn.Parameter(torch.tensor([0.5]), requires_grad=False)

    def compute_bin_offsets(self) -> Tensor:
        """Return the paper's weighting function: (bins,) offsets within ±2 · `half_limit`."""
        half_bin_count = self.bins // 2
        reach = self.reach.abs()
        half_limit = self.half_limit.abs()
        exponents = arange_like(half_bin_count, reach) / (half_bin_count - 1)
        inner_offsets = ((1 + half_limit * reach) ** exponents - 1) / reach
        outward_offsets = torch.cat([inner_offsets, 2 * half_limit])
        return torch.cat([-outward_offsets[1:].flip(0), outward_offsets])

    def refine_queries(self, queries: Queries, depth: int) -> Queries:
        """Return the output `queries` of layer `depth`, with its boxes as anchors and a new `head_state`."""
        state = queries.content
        if depth == 0:
            assert queries.anchors is not None
            preliminary_boxes = self.locate(state, queries.anchors.detach(), 0)
            edge_logits = self.edges[0](state)
        else:
            preliminary_boxes, previous_logits, _, previous_state = queries.head_state
            edge_logits = self.edges[depth](state + previous_state) + previous_logits
        reference_boxes = preliminary_boxes.detach()
        sizes = reference_boxes[..., 2:]
        distributions = edge_logits.unflatten(-1, (4, -1)).softmax(-1)
        offsets = (distributions * self.compute_bin_offsets()).sum(-1)
        xyxy_boxes = cxcywh_to_xyxy(reference_boxes) + offsets * torch.cat([-sizes, sizes], -1)
        head_state = preliminary_boxes, edge_logits, distributions, state.detach()
        return queries._replace(anchors=xyxy_to_cxcywh(xyxy_boxes), head_state=head_state)

    def _estimate_quality(self, distributions: Tensor, depth: int) -> Tensor:
        top_probabilities = distributions.topk(self.quality_ranks).values
        statistics = torch.cat([top_probabilities, top_probabilities.mean(-1, keepdim=True)], -1)
        return self.qualities[depth](statistics.flatten(-2))

    def forward(self, layers: Sequence[Queries], first_layer: int = 0) -> PredictionSet:
        # Refinement has stored each layer's boxes and edges in the next layer, except the last's.
        refined_layers = [*layers[1:], self.refine_queries(layers[-1], len(layers) - 1)]
        layer_predictions = []
        for depth in range(first_layer, len(layers)):
            preliminary_boxes, edge_logits, distributions, _ = refined_layers[depth].head_state
            boxes = refined_layers[depth].anchors
            assert boxes is not None
            quality_logits = self._estimate_quality(distributions, depth)
            logits = self.classify(layers[depth].content, depth) + quality_logits
            extras = {"edges": edge_logits, "reference_boxes": preliminary_boxes}
            layer_predictions.append(PredictionSet(logits, boxes, extras=extras))
        predictions = stack_layers(layer_predictions)
        bin_offsets = self.compute_bin_offsets().expand(*predictions.logits.shape[:3], -1)
        return predictions._replace(
            extras={**predictions.extras, "weighting_function": bin_offsets}
        )

    def predict_sets(self, decoded: TransformerOutput, last_only: bool) -> dict[str, PredictionSet]:
        sets = super().predict_sets(decoded, last_only)
        if not last_only:
            boxes = sets[MAIN_SET].extras["reference_boxes"][0]
            logits = self.classify(decoded.layers[0].content, 0)
            sets["preliminary"] = PredictionSet(logits, boxes).ensure_layer_axis()
        return sets
