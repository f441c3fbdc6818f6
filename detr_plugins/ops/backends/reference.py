"""Deformable attention in standard PyTorch operators. It runs anywhere, and ONNX export traces it."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def compute_attention(
    value: Tensor, sizes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    batch_size, _, num_heads, head_dim = value.shape
    # (batch·heads, head_dim, tokens)
    features = value.to(locations.dtype).permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    weights = weights.transpose(1, 2).flatten(0, 1)
    output = features.new_zeros(())
    start = 0
    for level, (height, width) in enumerate(sizes):
        feature_map = features.narrow(2, start, height * width).reshape(-1, head_dim, height, width)
        samples = F.grid_sample(feature_map, grids[:, :, level], align_corners=False)
        output = output + (samples * weights[:, None, :, level]).sum(-1)
        start += height * width
    output = output.reshape(batch_size, num_heads * head_dim, locations.shape[1])
    return output.transpose(1, 2).to(value.dtype)
