"""RF-DETR's queries. In training, several groups each select their own encoder tokens."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..heads.box_head import BoxClassHead
from ..heads.grouped_head import GroupedHead, apply_box_deltas
from ..layers.basic import MLP, apply_grouped_linear, init_xavier
from ..layers.positional_encoding import encode_anchors
from ..layers.tokens import Memory, Queries
from ..matching.prediction_sets import QueryLayout
from ..ops.indexing import gather_rows
from ..ops.precision import upcast_to_fp32
from .queries import Proposals, TopKTokens, make_default_boxes


@MODELS.register_module()
class GroupedQueries(nn.Module):
    """RF-DETR's queries: query i has learned content, and learned deltas for the i-th best proposal.

    Args:
        width: The embedding dimension.
        count: The number of queries in each group.
        groups: The number of groups in training, which must equal the `GroupedHead`'s. Inference
            uses only the first.
    """

    anchor_width = 4
    query_tables = ("table",)
    class_agnostic = False
    compiled_methods = ("forward",)

    def __init__(self, width: int, count: int, groups: int = 13) -> None:
        super().__init__()
        self.width = width
        self.trained_group_count = groups
        self.top_k = TopKTokens()
        # Each query's content, followed by its four box deltas.
        self.table = nn.Parameter(F.pad(torch.randn(count, groups, width), (0, 4)))
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(groups))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(groups))
        self.position = MLP([2 * width, width, width])
        init_xavier(self.projections)
        init_xavier(self.position)

    def limit_trained_groups(self, max_count: int, head: BoxClassHead) -> None:
        """Train only the first `max_count` groups. DDP needs the others' modules to be frozen."""
        self.trained_group_count = count = min(max_count, len(self.norms))
        head_copies = (head.classifiers[1 + count :], head.regressors[1 + count :])
        for modules in (self.projections[count:], self.norms[count:], *head_copies):
            modules.requires_grad_(False)

    def _project_tokens(self, features: Tensor, group_count: int) -> Tensor:
        """Project and normalize (batch, tokens, embed_dim) for each group, along a new first axis."""
        group_features = features.expand(group_count, -1, -1, -1)
        projected = apply_grouped_linear(self.projections[:group_count], group_features)
        norms = self.norms[:group_count]
        weights = torch.stack([norm.get_parameter("weight") for norm in norms])[:, None, None]
        biases = torch.stack([norm.get_parameter("bias") for norm in norms])[:, None, None]
        normalized = F.layer_norm(upcast_to_fp32(projected), (self.width,))
        return torch.addcmul(biases, normalized, weights)

    def forward(self, memory: Memory, head: GroupedHead) -> tuple[Queries, Proposals]:
        if not isinstance(head, GroupedHead) or head.groups != len(self.norms):
            raise ValueError(f"GroupedQueries need a GroupedHead with groups={len(self.norms)}.")
        group_count = self.trained_group_count if self.training else 1
        batch_size = memory.features.shape[0]
        default_boxes, is_invalid = make_default_boxes(memory)
        states = self._project_tokens(memory.features.masked_fill(is_invalid, 0), group_count)
        with torch.no_grad():
            scores = head.classify_by_group(states).amax(-1)
            token_indices = self.top_k(scores.flatten(0, 1), len(self.table))
            token_indices = token_indices.unflatten(0, (group_count, batch_size))
        default_boxes = default_boxes.masked_fill(is_invalid, 0).expand(group_count, -1, -1, -1)
        selected_boxes = gather_rows(default_boxes, token_indices)
        proposals = head.propose(gather_rows(states, token_indices), selected_boxes, memory)

        embeddings = (
            self.table[: token_indices.shape[2], :group_count].transpose(0, 1).flatten(0, 1)
        )
        anchors = apply_box_deltas(proposals.boxes.detach(), embeddings[:, self.width :])
        position = self.position(encode_anchors(memory.scale(anchors)[:, :, 0], self.width // 2))
        content = embeddings[:, : self.width].expand(batch_size, -1, -1)
        layout = QueryLayout(groups=group_count)
        return Queries(content, position, anchors, layout=layout), proposals
