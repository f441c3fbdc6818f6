"""Iterative refinement of the anchors between decoder layers."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..heads.box_head import BoxClassHead
from ..heads.distribution_head import DistributionHead
from ..layers.tokens import Queries


@MODELS.register_module()
class BoxRefinement(nn.Module):
    """Iterative box refinement: each layer's predicted box becomes the next layer's anchor.

    Args:
        look_forward_twice: Let the next layer's box loss also train the layer that predicted its
            anchor, as in DINO.
        logit_floor: The `eps` of the inverse sigmoid of the anchors.
    """

    def __init__(self, look_forward_twice: bool = False, logit_floor: float = 1e-5) -> None:
        super().__init__()
        self.look_forward_twice = look_forward_twice
        self.logit_floor = logit_floor

    def forward(self, queries: Queries, head: BoxClassHead, depth: int) -> Tensor:
        if queries.anchors is None:
            raise ValueError(
                "BoxRefinement needs queries with anchors, and LearnedQueries have none."
            )
        with torch.set_grad_enabled(self.look_forward_twice and torch.is_grad_enabled()):
            return head.locate(queries.content, queries.anchors, depth, self.logit_floor)


@MODELS.register_module()
class DistributionRefinement(nn.Module):
    """D-FINE's refinement: each layer passes its box and its edge distributions to the next."""

    compiled_methods = ("forward",)

    def forward(self, queries: Queries, head: BoxClassHead, depth: int) -> Queries:
        if not isinstance(head, DistributionHead):
            raise ValueError(
                "DistributionRefinement needs bbox_head.type='DistributionHead', "
                f"not {type(head).__name__!r}."
            )
        return head.refine_queries(queries, depth)
