"""DPT: a Pyramid Vision Transformer whose later stages use DePatch embeddings."""

from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ..layers.activation_checkpointing import enable_activation_checkpointing
from ..layers.attention import scaled_dot_product_attention, split_heads
from ..layers.basic import DropPath, FeedForward, InputDtypeLayerNorm
from ..layers.depatch import DePatch, PatchEmbedding

# One value for each stage.
DEPTHS = {"tiny": (2, 2, 2, 2), "small": (3, 4, 6, 3), "medium": (3, 4, 18, 3)}
EMBED_DIMS = (64, 128, 320, 512)
NUM_HEADS = (1, 2, 5, 8)
MLP_RATIOS = (8, 8, 4, 4)
REDUCTION_RATIOS = (8, 4, 2, 1)
PATCH_SIZES = (4, 2, 2, 2)
STRIDES = (4, 8, 16, 32)
POSITION_GRID_SIZES = (56, 28, 14, 7)  # The feature map sizes of 224×224 images.


def _init_trunc_normal(tensor: Tensor) -> Tensor:
    return nn.init.trunc_normal_(tensor, std=0.02)


class SpatialReductionAttention(nn.Module):
    """Every token attends to a copy of the feature map that is downsampled by `reduction_ratio`."""

    def __init__(self, embed_dim: int, num_heads: int, reduction_ratio: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.reduction_ratio = reduction_ratio
        self.query = nn.Linear(embed_dim, embed_dim)
        self.key_value = nn.Linear(embed_dim, 2 * embed_dim)
        self.output = nn.Linear(embed_dim, embed_dim)
        self.reduce: PatchEmbedding | None = None
        if reduction_ratio > 1:
            self.reduce = PatchEmbedding(embed_dim, embed_dim, reduction_ratio)

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> Tensor:
        reduced_tokens = tokens
        if self.reduce is not None:
            reduced_tokens, _ = self.reduce(tokens.unflatten(1, size).permute(0, 3, 1, 2))
        query = self.query(tokens)
        key_value = self.key_value(reduced_tokens)
        # Fused attention's backward pass is parallel over keys and heads, of which early stages
        # have too few to fill a GPU. So chunks of the queries become batch entries of their own.
        chunk_count = 1
        if query.is_cuda and query.requires_grad:
            chunk_count = self.reduction_ratio**2 // self.num_heads // 2
        if chunk_count > 1:
            query = F.pad(query, (0, 0, 0, -query.shape[1] % chunk_count))
            query = query.reshape(len(query) * chunk_count, -1, query.shape[2])
            key_value = key_value[:, None].expand(-1, chunk_count, -1, -1).flatten(0, 1)
        key, value = key_value.chunk(2, -1)
        query, key, value = (split_heads(tensor, self.num_heads) for tensor in (query, key, value))
        output = scaled_dot_product_attention(query, key, value, attention_mask=None, dropout=0.0)
        if chunk_count > 1:
            output = output.reshape(len(tokens), -1, tokens.shape[2])[:, : tokens.shape[1]]
        return self.output(output)


class Block(nn.Module):
    """A pre-norm transformer block of the 0-based `stage`. `drop_path` is a probability."""

    # The attention stays eager: compiled, it would support only sizes that are equal modulo 8.
    compiled_methods = ("forward_after_attention",)

    def __init__(self, stage: int, drop_path: float) -> None:
        super().__init__()
        embed_dim = EMBED_DIMS[stage]
        self.attention_norm = InputDtypeLayerNorm(embed_dim, eps=1e-6)
        self.attention = SpatialReductionAttention(
            embed_dim, NUM_HEADS[stage], REDUCTION_RATIOS[stage]
        )
        self.feed_forward_norm = InputDtypeLayerNorm(embed_dim, eps=1e-6)
        self.feed_forward = FeedForward(embed_dim, embed_dim * MLP_RATIOS[stage], "gelu")
        self.drop_path = DropPath(drop_path)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                _init_trunc_normal(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> Tensor:
        attention_output = self.attention(self.attention_norm(tokens), size)
        return self.forward_after_attention(tokens, attention_output)

    def forward_after_attention(self, tokens: Tensor, attention_output: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(attention_output)
        return tokens + self.drop_path(self.feed_forward(self.feed_forward_norm(tokens)))


class Stage(nn.Module):
    def __init__(self, index: int, embedding: nn.Module, drop_path_rates: Sequence[float]) -> None:
        super().__init__()
        self.grid_size = POSITION_GRID_SIZES[index]
        self.embedding = embedding
        # The last stage's first position embedding belongs to the classifier's class token.
        position_count = self.grid_size**2 + (1 if index == 3 else 0)
        position_embedding = _init_trunc_normal(torch.empty(1, position_count, EMBED_DIMS[index]))
        self.position = nn.Parameter(position_embedding)
        self.blocks = nn.ModuleList(Block(index, drop_path) for drop_path in drop_path_rates)

    def forward(self, feature_map: Tensor, class_token: Tensor | None = None) -> Tensor:
        """Return the next feature map or, with a `class_token`, all tokens with that one first."""
        tokens, size = self.embedding(feature_map)
        position = self.position[:, -(self.grid_size**2) :]
        position = position.unflatten(1, (self.grid_size, self.grid_size)).permute(0, 3, 1, 2)
        position = F.interpolate(position, size, mode="bilinear", align_corners=False)
        tokens = tokens + position.flatten(2).transpose(1, 2)
        if class_token is not None:
            class_tokens = (class_token + self.position[:, :1]).expand(tokens.shape[0], -1, -1)
            tokens = torch.cat([class_tokens, tokens], 1)
        for block in self.blocks:
            tokens = block(tokens, size)
        return tokens.unflatten(1, size).permute(0, 3, 1, 2) if class_token is None else tokens


@MODELS.register_module()
class DePatchPVT(BaseModule):
    """DPT's backbone, with feature maps of 64, 128, 320 and 512 channels at strides 4, 8, 16 and 32.

    Args:
        arch: 'tiny', 'small' or 'medium'.
        depatch_stages: The 1-based stages that use DePatch. With none, this is PVT.
        points: DePatch samples each patch on a grid of `points`×`points`.
        out_indices: The 0-based stages whose feature maps are returned. Later stages are not built.
        frozen_stages: The number of stages, from the first, that do not train.
        drop_path_rate: The last block's stochastic depth probability. It rises linearly from 0.
        with_cp: Use activation checkpointing in each block.
        in_channels: The number of channels of the images.
        backend: The backend of `ops.deformable_attention`, which DePatch samples with.
        init_cfg: `dict(type='Pretrained', checkpoint=...)` loads any supported checkpoint layout.
    """

    def __init__(
        self,
        arch: str = "tiny",
        depatch_stages: Sequence[int] = (2, 3, 4),
        points: int = 3,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = 0,
        drop_path_rate: float = 0.1,
        with_cp: bool = False,
        in_channels: int = 3,
        backend: str = "auto",
        init_cfg: dict | None = None,
    ) -> None:
        if isinstance(init_cfg, dict) and init_cfg["type"] == "Pretrained":
            init_cfg = {"type": "PublishedWeights", "checkpoint": init_cfg["checkpoint"]}
        super().__init__(init_cfg)
        if arch not in DEPTHS:
            raise ValueError(f"arch must be one of {list(DEPTHS)}, not {arch!r}.")
        if not set(depatch_stages) <= {1, 2, 3, 4}:
            raise ValueError(f"depatch_stages must be between 1 and 4, not {depatch_stages}.")
        if not set(out_indices) <= {0, 1, 2, 3}:
            raise ValueError(f"out_indices must be between 0 and 3, not {out_indices}.")
        self.out_indices = tuple(out_indices)
        self.frozen_stages = max(frozen_stages, 0)
        depths = DEPTHS[arch]
        drop_path_rates = iter(
            torch.linspace(0, drop_path_rate, sum(depths), device="cpu").tolist()
        )
        channels = (in_channels, *EMBED_DIMS)
        self.stages = nn.ModuleList()
        for index in range(max(out_indices) + 1):
            embedding_arguments = channels[index], channels[index + 1], PATCH_SIZES[index]
            if index + 1 in depatch_stages:
                embedding: nn.Module = DePatch(*embedding_arguments, points, backend)
            else:
                embedding = PatchEmbedding(*embedding_arguments)
            self.stages.append(
                Stage(index, embedding, list(islice(drop_path_rates, depths[index])))
            )
        self.stages[: self.frozen_stages].requires_grad_(False)
        self.set_grad_checkpointing(with_cp)
        self.train()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for block in self.modules():
            if isinstance(block, Block):
                vars(block).pop("forward", None)
                if enable:
                    enable_activation_checkpointing(block)

    def train(self, mode: bool = True) -> "DePatchPVT":
        super().train(mode)
        self.stages[: self.frozen_stages].eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if images.shape[2] < 32 or images.shape[3] < 32:
            raise ValueError(f"Images must be at least 32×32, not {tuple(images.shape[2:])}.")
        x = images
        feature_maps = []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        # mmcv's compiled operators read any tensor as if it were contiguous.
        return tuple(feature_maps[index].contiguous() for index in self.out_indices)
