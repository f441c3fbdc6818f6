"""The sources of the decoder's queries. Each implements `QuerySource`."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..heads.box_head import BoxClassHead
from ..layers.basic import Float32Linear, InputDtypeLayerNorm, init_xavier, make_xavier_linear
from ..layers.positional_encoding import encode_sine
from ..layers.tokens import Memory, Queries, arange_like
from ..matching.prediction_sets import DotProductMasks, PredictionSet
from ..ops.boxes import clamp_probability, xyxy_to_cxcywh
from ..ops.indexing import gather_rows
from ..ops.precision import upcast_to_fp32

Proposals = PredictionSet  # The encoder's predictions, without a layer axis.


def _expand_to_batch(tensor: Tensor, memory: Memory) -> Tensor:
    return tensor.expand(memory.features.shape[0], -1, -1)


@MODELS.register_module()
class LearnedQueries(nn.Module):
    """DETR's queries: learned positions, zero content and no anchors.

    Args:
        width: The embedding dimension.
        count: The number of queries.
    """

    anchor_width = 0
    query_tables = ("position",)

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.randn(count, width))

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, None]:
        position = _expand_to_batch(self.position, memory)
        content = 0 * position  # Zeros that require a gradient, like later layers' states.
        return Queries(content, position), None


@MODELS.register_module()
class PointQueries(nn.Module):
    """Deformable DETR's queries: learned content and positions. A position gives a reference point.

    Args:
        width: The embedding dimension.
        count: The number of queries.
    """

    anchor_width = 2
    query_tables = ("embedding",)

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(count, 2 * width))
        self.reference_points = make_xavier_linear(width, 2, Float32Linear)

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, None]:
        position, content = _expand_to_batch(self.embedding, memory).chunk(2, -1)
        return Queries(content, position, self.reference_points(position).sigmoid()), None


@MODELS.register_module()
class PatternQueries(nn.Module):
    """Anchor DETR's queries: every learned anchor point, combined with every learned pattern.

    Args:
        width: The embedding dimension.
        count: The number of queries: the number of points times `patterns`.
        patterns: The number of content embeddings.
    """

    anchor_width = 2
    query_tables = ("points", "patterns")

    def __init__(self, width: int, count: int, patterns: int = 3) -> None:
        super().__init__()
        if count % patterns:
            raise ValueError(f"num_queries={count} must be a multiple of patterns={patterns}.")
        self.points = nn.Parameter(torch.rand(count // patterns, 2))
        self.patterns = nn.Parameter(torch.randn(patterns, width))

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, None]:
        content = self.patterns[:, None].expand(-1, len(self.points), -1).flatten(0, 1)
        points = self.points.repeat(len(self.patterns), 1)
        content = _expand_to_batch(content, memory)
        return Queries(content, anchors=_expand_to_batch(points, memory)), None


@MODELS.register_module()
class BoxQueries(nn.Module):
    """DAB-DETR's queries: learned anchor boxes, with zero content.

    Args:
        width: The embedding dimension.
        count: The number of queries.
        shared_content: Learn one content embedding for all queries, as DN-DETR does. Its last
            channel stays 0, which distinguishes these queries from denoising queries.
    """

    anchor_width = 4
    query_tables = ("box_logits",)

    def __init__(self, width: int, count: int, shared_content: bool = False) -> None:
        super().__init__()
        self.width = width
        self.box_logits = nn.Parameter(torch.randn(count, 4))
        self.content = nn.Parameter(torch.randn(width - 1)) if shared_content else None

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, None]:
        anchors = _expand_to_batch(self.box_logits.sigmoid(), memory)
        content = anchors.new_zeros(*anchors.shape[:2], self.width)
        if self.content is not None:
            content = content + F.pad(self.content, (0, 1))
        return Queries(content, anchors=anchors), None


@MODELS.register_module()
class WholeImageQueries(nn.Module):
    """Dynamic DETR's queries: learned content, and learned boxes initialized to the whole image.

    Args:
        width: The embedding dimension.
        count: The number of queries.
    """

    anchor_width = 4
    query_tables = ("content",)

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.content = nn.Parameter(torch.randn(count, width))
        self.boxes = nn.Parameter(torch.tensor([0.5, 0.5, 1.0, 1.0]).repeat(count, 1))

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, None]:
        content = _expand_to_batch(self.content, memory)
        return Queries(content, anchors=_expand_to_batch(self.boxes, memory)), None


def make_default_boxes(memory: Memory) -> tuple[Tensor, Tensor]:
    """Return a box around each token, and a (batch, tokens, 1) mask of the invalid ones.

    A box is invalid if a coordinate is within 0.01 of the limits 0 and 1.
    """
    centers = memory.compute_token_centers()
    level_box_sizes = [
        centers.new_full((height * width, 2), 0.05 * 2**level)
        for level, (height, width) in enumerate(memory.sizes)
    ]
    boxes = torch.cat([centers, torch.cat(level_box_sizes).expand_as(centers)], -1)
    # Padded tokens have centers beyond 1, so this excludes them too.
    return boxes, ((boxes <= 0.01) | (boxes >= 0.99)).any(-1, keepdim=True)


class TopKTokens(nn.Module):
    """The indices of each image's `count` highest scores.

    It is a module so that the self-check can override it, because rounding can reorder scores.
    """

    def forward(self, scores: Tensor, count: int) -> Tensor:
        return scores.topk(torch.sym_min(count, scores.shape[1])).indices


class Proposer(nn.Module):
    """Computes a state for the head and a default box for every token. Invalid boxes are all ones."""

    compiled_methods = ("forward",)

    def __init__(self, embed_dim: int, class_agnostic: bool = False) -> None:
        super().__init__()
        self.class_agnostic = class_agnostic
        self.top_k = TopKTokens()
        self.projection = nn.Linear(embed_dim, embed_dim)
        self.norm = InputDtypeLayerNorm(embed_dim)
        init_xavier(self)

    def forward(self, memory: Memory) -> tuple[Tensor, Tensor]:
        default_boxes, is_invalid = make_default_boxes(memory)
        anchors = default_boxes.masked_fill(is_invalid, 1)
        return self._project_tokens(memory.features, anchors), anchors

    def _project_tokens(self, features: Tensor, anchors: Tensor) -> Tensor:
        is_invalid = anchors[..., :1] == 1
        return self.norm(self.projection(features.masked_fill(is_invalid, 0)))

    def select_proposals(
        self, memory: Memory, head: BoxClassHead, count: int
    ) -> tuple[Tensor, Proposals]:
        """Return the states and proposals of the `count` tokens with the highest class score."""
        with torch.no_grad():
            states, anchors = self(memory)
            token_indices = self.top_k(head.classify(states, -1).amax(-1), count)
        # The states are recomputed, so that the backward pass covers only the selected tokens.
        anchors = gather_rows(anchors, token_indices)
        states = self._project_tokens(gather_rows(memory.features, token_indices), anchors)
        return states, head.propose(states, anchors, memory)


@MODELS.register_module()
class ProposalQueries(nn.Module):
    """Two-stage Deformable DETR's queries: the top proposals give anchors, positions and content.

    Args:
        width: The embedding dimension.
        count: The number of queries.
    """

    anchor_width = 4
    query_tables = ()

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.width = width
        self.count = count
        self.proposer = Proposer(width, class_agnostic=True)
        self.projection = nn.Linear(2 * width, 2 * width)
        self.norm = nn.LayerNorm(2 * width)
        init_xavier(self.projection)

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, Proposals]:
        states, anchors = self.proposer(memory)
        proposals = head.propose(states, anchors, memory)._replace(class_agnostic=True)
        token_indices = self.proposer.top_k(proposals.logits[..., 0], self.count)
        anchors = gather_rows(proposals.boxes, token_indices).detach()
        embeddings = self.projection(encode_sine(anchors, self.width // 2).flatten(2))
        position, content = self.norm(embeddings.to(anchors.dtype)).chunk(2, -1)
        return Queries(content, position, anchors), proposals


@MODELS.register_module()
class MixedQueries(nn.Module):
    """DINO's mixed query selection: anchors from the top proposals, and learned content.

    Args:
        width: The embedding dimension.
        count: The number of queries.
    """

    anchor_width = 4
    query_tables = ("content",)

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.proposer = Proposer(width)
        self.content = nn.Parameter(nn.init.xavier_uniform_(torch.empty(count, width)))

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, Proposals]:
        states, proposals = self.proposer.select_proposals(memory, head, len(self.content))
        content = _expand_to_batch(self.content[: states.shape[1]], memory)
        return Queries(content, anchors=proposals.boxes.detach()), proposals


class MasksToBoxes(nn.Module):
    """The box from the first to the last foreground pixel of each proposal's mask.

    It is a module so that the self-check can override it, because rounding can flip a pixel.
    """

    @torch.no_grad()
    def forward(self, proposals: Proposals) -> Tensor:
        masks = proposals.ensure_layer_axis().masks
        assert isinstance(masks, DotProductMasks)
        (logits,) = masks.compute_layer_logits()
        axis_ranges = []
        for has_foreground in (logits.amax(2) > 0, logits.amax(3) > 0):  # x, then y
            length = has_foreground.shape[2]
            coordinates = arange_like(length, proposals.boxes) / length
            start = torch.where(has_foreground, coordinates, 1).amin(2)
            end = (has_foreground * coordinates).amax(2).maximum(start)
            axis_ranges.append(torch.stack([start, end], -1))
        return xyxy_to_cxcywh(torch.stack(axis_ranges, -1).flatten(2))


@MODELS.register_module()
class SelectedQueries(nn.Module):
    """RT-DETR's and Mask DINO's queries: the top tokens give the content, and their boxes the anchors.

    Args:
        width: The embedding dimension.
        count: The number of queries.
        from_masks: Take the anchors from the bounding boxes of the proposals' masks.
    """

    anchor_width = 4
    query_tables = ()

    def __init__(self, width: int, count: int, from_masks: bool = False) -> None:
        super().__init__()
        self.count = count
        self.proposer = Proposer(width)
        self.mask_boxes = MasksToBoxes() if from_masks else None

    def forward(self, memory: Memory, head: BoxClassHead) -> tuple[Queries, Proposals]:
        states, proposals = self.proposer.select_proposals(memory, head, self.count)
        anchors = proposals.boxes.detach()
        if self.mask_boxes is not None:
            anchors = clamp_probability(self.mask_boxes(proposals), head.logit_floor)
        return Queries(upcast_to_fp32(states.detach()), anchors=anchors), proposals
