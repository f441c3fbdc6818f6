"""RF-DETR's backbone: DINOv2, with window attention in most blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ..errors import InputError
from ..layers.activation_checkpointing import enable_activation_checkpointing
from ..layers.attention import compute_low_precision_attention, split_heads
from ..layers.basic import InputDtypeLayerNorm
from ..layers.tokens import arange_like
from ..ops.precision import disable_autocast

NORM_EPS = 1e-6


def _compute_bicubic_weights(output_length: int, input_length: int, like: Tensor) -> Tensor:
    """Return the (output_length, input_length) matrix of antialiased bicubic resizing along one axis."""
    centers = (arange_like(output_length, like) + 0.5) * input_length / output_length
    kernel_scale = (2 * centers[0]).clamp(min=1)  # The first center is half the scale factor.
    x = (arange_like(input_length, like) + 0.5 - centers[:, None]).abs() / kernel_scale
    inner_weights = (1.5 * x - 2.5) * x * x + 1
    outer_weights = ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, inner_weights, outer_weights * (x < 2))
    return weights / weights.sum(1, keepdim=True)


def resize_position_embedding(embedding: Tensor, height: int, width: int) -> Tensor:
    """Resize (grid_size², embed_dim) to (height, width, embed_dim), bicubically with antialiasing.

    Unlike `interpolate`, the two matrix products export to every runtime.
    """
    grid_size = round(len(embedding) ** 0.5)
    with disable_autocast(embedding):
        y_weights = _compute_bicubic_weights(height, grid_size, embedding)
        resized_rows = y_weights @ embedding.reshape(grid_size, -1)
        x_weights = _compute_bicubic_weights(width, grid_size, embedding)
        return x_weights @ resized_rows.unflatten(1, (grid_size, -1))


class _LayerScale(nn.Module):
    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(embed_dim))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class _Block(nn.Module):
    """A pre-norm transformer block, with timm's parameter names."""

    compiled_methods = ("forward",)

    def __init__(self, embed_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.norm1 = InputDtypeLayerNorm(embed_dim, eps=NORM_EPS)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(embed_dim, 3 * embed_dim), "proj": nn.Linear(embed_dim, embed_dim)}
        )
        self.ls1 = _LayerScale(embed_dim)
        self.norm2 = InputDtypeLayerNorm(embed_dim, eps=NORM_EPS)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(embed_dim, 4 * embed_dim), "fc2": nn.Linear(4 * embed_dim, embed_dim)}
        )
        self.ls2 = _LayerScale(embed_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        projections = split_heads(self.attn["qkv"](self.norm1(tokens)), 3 * self.num_heads)
        query, key, value = projections.chunk(3, 1)
        attention_output = compute_low_precision_attention(
            query, key, value, attention_mask=None, dropout=0.0
        )
        tokens = tokens + self.ls1(self.attn["proj"](attention_output))
        hidden = F.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens + self.ls2(self.mlp["fc2"](hidden))


@MODELS.register_module()
class WindowedViT(BaseModule):
    """A ViT with window attention that returns feature maps from several blocks. The defaults are ViT-S.

    Args:
        patch_size: The height and width of a patch in pixels, and the stride of every feature map.
        windows: The number of windows along each axis. Image sizes must be multiples of
            `patch_size` · `windows`.
        grid: The height and width of the position embedding, in patches. It is resized to the input.
        width: The embedding dimension.
        depth: The number of blocks.
        heads: The number of attention heads.
        global_blocks: The 0-based blocks that attend over the whole image.
        out_indices: The 0-based blocks whose outputs are returned.
        with_cp: Use activation checkpointing in each block.
        init_cfg: The weight initialization config, as for any MMDetection backbone.
    """

    compiled_methods = ("embed_patches", "merge_windows")

    def __init__(
        self,
        patch_size: int = 16,
        windows: int = 2,
        grid: int = 24,
        width: int = 384,
        depth: int = 12,
        heads: int = 6,
        global_blocks: Sequence[int] = (3, 6, 9),
        out_indices: Sequence[int] = (2, 5, 8, 11),
        with_cp: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.windows = windows
        self.global_blocks = global_blocks
        self.out_indices = out_indices
        self.strides = [patch_size] * len(out_indices)
        self.size_multiple = patch_size * windows
        self.patches = nn.Conv2d(3, width, patch_size, patch_size)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        # The first position embedding is the class token's.
        self.position = nn.Parameter(0.02 * torch.randn(1, 1 + grid**2, width))
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.norm = InputDtypeLayerNorm(width, eps=NORM_EPS)
        if with_cp:
            for block in self.blocks:
                enable_activation_checkpointing(block)

    def count_layers_above(self, parameter_name: str) -> int:
        """Return a parameter's exponent in the authors' layer-wise learning rate decay."""
        module_name, _, subpath = parameter_name.partition(".")
        if module_name == "blocks":
            block_index = int(subpath.partition(".")[0])
            return len(self.blocks) + 1 - block_index
        return 0 if module_name == "norm" else len(self.blocks) + 2

    def embed_patches(self, patches: Tensor) -> Tensor:
        """Split (batch, rows, columns, embed_dim) into windows, with positions and class tokens."""
        batch_size, rows, columns, embed_dim = patches.shape
        count = self.windows
        x = patches + resize_position_embedding(self.position[0, 1:], rows, columns)
        windows = x.reshape(batch_size, count, rows // count, count, columns // count, embed_dim)
        tokens = windows.transpose(2, 3).flatten(3, 4).flatten(0, 2)
        class_tokens = (self.class_token + self.position[:, :1]).expand(tokens.shape[0], -1, -1)
        return torch.cat([class_tokens, tokens], 1)

    def merge_windows(self, tokens: Tensor, patches: Tensor) -> Tensor:
        """Return the normalized tokens as a feature map, of the size and dtype of `patches`."""
        batch_size, rows, columns, embed_dim = patches.shape
        count = self.windows
        x = self.norm(tokens[:, 1:]).to(patches.dtype)
        windows = x.reshape(batch_size, count, count, rows // count, columns // count, embed_dim)
        return windows.transpose(2, 3).reshape(patches.shape).movedim(3, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        batch_size, _, height, width = images.shape
        if height % self.size_multiple or width % self.size_multiple:
            raise InputError(
                f"The image width and height must be multiples of {self.size_multiple}, "
                f"not {width}×{height}."
            )
        patches = self.patches(images).movedim(1, 3)
        tokens = self.embed_patches(patches)
        feature_maps = []
        for index, block in enumerate(self.blocks):
            if index in self.global_blocks:
                image_tokens = tokens.reshape(batch_size, -1, tokens.shape[2])
                tokens = block(image_tokens).reshape(tokens.shape)
            else:
                tokens = block(tokens)
            if index in self.out_indices:
                feature_maps.append(self.merge_windows(tokens, patches))
        return tuple(feature_maps)
