"""The configurable transformer, registered with DETR's and with Deformable DETR's defaults."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError
from ..heads.box_head import BoxClassHead, TransformerOutput
from ..layers.activation_checkpointing import enable_activation_checkpointing
from ..layers.basic import FeedForward, init_xavier
from ..layers.tokens import Memory, Queries, as_tokens, make_padding_mask
from ..ops.attention import FeatureLevels
from ..ops.precision import upcast_to_fp32
from .denoising import NoisedQueries
from .layers import EncoderLayer, TransformerEncoder, init_identical_layers
from .protocols import (
    Encoder,
    HasBackend,
    PixelDecoder,
    Positions,
    Proposing,
    QuerySource,
    Refinement,
)


@MODELS.register_module()
class DetrTransformer(nn.Module):
    """An encoder and a decoder built from configurable components. The defaults are DETR's.

    Args:
        width: The embedding dimension.
        heads: The number of attention heads.
        hidden: The hidden dimension of the feed-forward networks.
        encoder_layers: The number of encoder layers.
        decoder_layers: The number of decoder layers.
        dropout: The dropout probability, in attention, feed-forward networks and residuals.
        activation: The feed-forward networks' activation: 'relu', 'prelu', 'gelu' or 'silu'.
        num_queries: The number of queries.
        positions: The config of the positional encoding. The default type is `SinePositions`.
        queries: The config of the query source. The default type is `LearnedQueries`.
        attention: The config of the encoder's attention. The default is `DenseAttention`.
        self_attention: The config of the attention among queries. The default is
            `QuerySelfAttention`.
        cross_attention: The config of the decoder's attention over the image. The default is
            `attention`.
        first_cross_attention: Overrides of `cross_attention` for the first decoder layer.
        refinement: The config of the anchor refinement between decoder layers. None keeps the anchors.
        levels: The number of feature levels, each of which gets a learned embedding. None adds none.
        final_norm: Normalize each decoder layer's output for the head.
        logit_floor: The `eps` of the head's inverse sigmoid, which keeps the anchors' logits finite.
        with_cp: Use activation checkpointing in each layer.
        encoder: The config of an `Encoder`, instead of the `encoder_layers` layers around `attention`.
        decoder_layer: The config of a decoder layer. The default is `DecoderLayer`.
        xavier: Use Xavier initialization in the layers. False uses PyTorch's defaults, as Anchor DETR
            does, and implies `identical_layers`.
        identical_layers: Initialize every layer of the encoder or decoder as a copy of the first.
        pixel_decoder: The config of a `PixelDecoder`, for a head that predicts masks.
        backend: The backend of `ops.deformable_attention`, for every component that calls it.
    """

    compiled_methods = ("flatten_levels",)

    def __init__(
        self,
        width: int = 256,
        heads: int = 8,
        hidden: int = 2048,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        dropout: float = 0.1,
        activation: str = "relu",
        num_queries: int = 100,
        positions: dict | None = None,
        queries: dict | None = None,
        attention: dict | None = None,
        self_attention: dict | None = None,
        cross_attention: dict | None = None,
        first_cross_attention: dict | None = None,
        refinement: dict | None = None,
        levels: int | None = None,
        final_norm: bool = True,
        logit_floor: float = 1e-5,
        with_cp: bool = False,
        encoder: dict | None = None,
        decoder_layer: dict | None = None,
        xavier: bool = True,
        identical_layers: bool = False,
        pixel_decoder: dict | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.width = width
        self.logit_floor = logit_floor
        attention = attention or {"type": "DenseAttention"}
        self_attention = self_attention or {"type": "QuerySelfAttention"}
        decoder_layer = decoder_layer or {"type": "DecoderLayer"}
        cross_attention_configs = [cross_attention or attention] * decoder_layers
        cross_attention_configs[0] = {**cross_attention_configs[0], **(first_cross_attention or {})}

        def build_attention(config: dict) -> nn.Module:
            return MODELS.build({"width": width, "heads": heads, "dropout": dropout, **config})

        def build_feed_forward() -> FeedForward:
            feed_forward = FeedForward(width, hidden, activation, dropout)
            init_xavier(feed_forward)
            return feed_forward

        self.positions: Positions = MODELS.build(
            {"type": "SinePositions", "width": width, **(positions or {})}
        )
        self.level_embedding = nn.Parameter(torch.randn(levels, width)) if levels else None
        if encoder is None:
            self.encoder: Encoder = TransformerEncoder(
                EncoderLayer(build_attention(attention), build_feed_forward(), width, dropout)
                for _ in range(encoder_layers)
            )
        else:
            self.encoder = MODELS.build({"width": width, **encoder})
        self.pixel_decoder: PixelDecoder | None = None
        if pixel_decoder is not None:
            self.pixel_decoder = MODELS.build({"width": width, **pixel_decoder})
        self._queries_config = {
            "type": "LearnedQueries",
            "width": width,
            "count": num_queries,
            **(queries or {}),
        }
        self.queries: QuerySource = MODELS.build(dict(self._queries_config))
        self.decoder = nn.ModuleList()
        for cross_attention_config in cross_attention_configs:
            layer_arguments = {
                "self_attention": build_attention(self_attention),
                "cross_attention": build_attention(cross_attention_config),
                "feed_forward": build_feed_forward(),
                "width": width,
                "dropout": dropout,
            }
            self.decoder.append(MODELS.build(dict(decoder_layer), default_args=layer_arguments))
        self.refinement: Refinement | None = MODELS.build(refinement) if refinement else None
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()

        layer_stacks = [child for child in self.children() if isinstance(child, nn.ModuleList)]
        for layers in layer_stacks:
            if layers and (identical_layers or not xavier):
                init_identical_layers(layers, xavier)
            if with_cp:
                for layer in layers:
                    enable_activation_checkpointing(layer)
        if backend != "auto":
            self._set_backend(backend)

    def _set_backend(self, backend: str) -> None:
        modules = [module for module in self.modules() if isinstance(module, HasBackend)]
        if not modules:
            raise InputError(
                f"backend={backend!r} has no effect: this transformer has no deformable attention."
            )
        for module in modules:
            module.backend = backend

    @property
    def query_count(self) -> int:
        return self._queries_config["count"]

    def set_query_count(self, count: int) -> None:
        """Rebuild and reinitialize the query source, unless it has `count` queries already."""
        if count != self.query_count:
            self._queries_config["count"] = count
            parameter = next(self.parameters())
            self.queries = (
                MODELS.build(dict(self._queries_config)).to(parameter).train(self.training)
            )

    @property
    def proposer(self) -> Proposing | None:
        modules = self.get_submodule("queries").modules()
        return next((module for module in modules if isinstance(module, Proposing)), None)

    @property
    def head_copy_count(self) -> int:
        """One copy for each decoder layer, and a last one if the encoder makes proposals."""
        return len(self.decoder) + (0 if self.proposer is None else 1)

    def forward(
        self,
        feature_maps: Sequence[Tensor],
        padded_size: Sequence[int],
        image_sizes: Tensor | None,
        head: BoxClassHead,
        noised_queries: NoisedQueries | None = None,
        laterals: Sequence[Tensor] = (),
    ) -> TransformerOutput:
        """Encode the neck's `feature_maps`, and decode the queries.

        Args:
            padded_size: The height and width of the input batch.
            image_sizes: The (batch, 2) unpadded heights and widths, or None without padding.
            laterals: The backbone's finer feature maps, for the pixel decoder.
        """
        memory = self.flatten_levels(feature_maps, padded_size, image_sizes)
        memory = self.encoder(memory, self.positions)
        if self.pixel_decoder is not None:
            memory = self.pixel_decoder(memory, laterals)
        queries, proposals = self.queries(memory, head)
        if proposals is not None and not head.shared and len(head.classifiers) == len(self.decoder):
            raise ValueError(
                f"{type(self.queries).__name__} makes proposals, so it must declare `class_agnostic`."
            )
        if noised_queries is not None:
            queries = noised_queries.prepend_to(queries)
        layer_outputs = self.decode_queries(queries, memory, head)
        return TransformerOutput(layer_outputs, memory, proposals, queries)

    def flatten_levels(
        self, feature_maps: Sequence[Tensor], padded_size: Sequence[int], image_sizes: Tensor | None
    ) -> Memory:
        """Flatten `feature_maps` to tokens, with their positional encoding and padding mask."""
        if self.level_embedding is not None and len(self.level_embedding) != len(feature_maps):
            raise ValueError(
                f"The transformer has levels={len(self.level_embedding)}, "
                f"but the neck returned {len(feature_maps)} feature maps."
            )
        empty = feature_maps[0].new_empty(0, 0)
        # Under autocast, the encoder's long residual stream stays in 16 bits.
        token_dtype = (empty @ empty).dtype
        coordinate_dtype = upcast_to_fp32(empty).dtype
        level_sizes = [tuple(level.shape[2:]) for level in feature_maps]
        levels = FeatureLevels.from_sizes(level_sizes, empty.device)
        valid_sizes = levels.shapes.expand(feature_maps[0].shape[0], -1, -1)
        if image_sizes is not None:
            # Index i of a level is valid if input pixel floor(i · padded size / level size) is.
            padded_shape = FeatureLevels.from_sizes([padded_size], empty.device).shapes
            valid_sizes = (image_sizes[:, None] * valid_sizes + padded_shape - 1) // padded_shape
        level_positions = []
        padding_masks = []
        for level, valid_size in enumerate(valid_sizes.to(coordinate_dtype).unbind(1)):
            size = feature_maps[level].shape[2], feature_maps[level].shape[3]
            position = self.positions.of_cells(size, valid_size, token_dtype).flatten(1, 2)
            if self.level_embedding is not None:
                position = position + self.level_embedding[level].to(token_dtype)
            level_positions.append(position)
            padding_masks.append(make_padding_mask(size, valid_size).flatten(1))
        return Memory(
            as_tokens([level.to(token_dtype) for level in feature_maps]),
            torch.cat(level_positions, 1),
            None if image_sizes is None else torch.cat(padding_masks, 1),
            (valid_sizes.to(coordinate_dtype) / levels.shapes).flip(-1),
            levels,
        )

    def decode_queries(self, queries: Queries, memory: Memory, head: BoxClassHead) -> list[Queries]:
        """Return each decoder layer's output as `content`, with the anchors that it received."""
        layout = queries.layout
        # A layer gets `groups` only where it is needed, so a custom layer need not accept it.
        needs_groups = layout.groups > 1 and layout.attention_mask is None
        mask_arguments = (None, layout.groups) if needs_groups else (layout.attention_mask,)
        queries = queries._replace(content=queries.content.contiguous())
        anchors = queries.anchors
        level_anchors = None if anchors is None else memory.scale(anchors)
        layer_outputs = []
        for depth, layer in enumerate(self.decoder):
            if depth and self.refinement is not None:
                refined = self.refinement(queries, head, depth - 1)
                if not isinstance(refined, Queries):
                    refined = queries._replace(anchors=refined)
                queries = refined
                anchors = queries.anchors
                assert anchors is not None
                # The head may backpropagate through `anchors`. The next layer may not.
                queries = queries._replace(anchors=anchors.detach())
                level_anchors = memory.scale(anchors.detach())
            positions = self.positions.for_decoder(queries, memory, depth)
            state = layer(queries.content, *positions, level_anchors, memory, *mask_arguments)
            queries = queries._replace(content=state)
            layer_outputs.append(queries._replace(content=self.norm(state), anchors=anchors))
        return layer_outputs


@MODELS.register_module()
class DeformableTransformer(DetrTransformer):
    """`DetrTransformer` with Deformable DETR's defaults.

    Args:
        levels: The number of feature levels.
        points: The default attention's number of sampling points per head and level.
        backend: The backend of `ops.deformable_attention`.
        **overrides: Any other argument of `DetrTransformer`.
    """

    def __init__(
        self, levels: int = 4, points: int = 4, backend: str = "auto", **overrides: Any
    ) -> None:
        defaults: dict[str, Any] = {
            "hidden": 1024,
            "num_queries": 300,
            "positions": {"offset": -0.5},
            "queries": {"type": "PointQueries"},
            "attention": {"type": "DeformableAttention", "levels": levels, "points": points},
            "final_norm": False,
        }
        super().__init__(levels=levels, backend=backend, **(defaults | overrides))
