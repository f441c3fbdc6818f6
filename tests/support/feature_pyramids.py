"""Random feature pyramids, for the modules that read a `Memory`."""

import torch

from detr_plugins.layers.tokens import Memory, as_tokens
from detr_plugins.ops.attention import FeatureLevels


def make_feature_pyramid(sizes, channels):
    """Return fp64 feature maps of two images, and their `Memory`, without positions or padding."""
    torch.manual_seed(0)
    feature_maps = [torch.randn(2, channels, *size, dtype=torch.float64) for size in sizes]
    tokens = as_tokens(feature_maps)
    valid_ratios = torch.ones(2, len(sizes), 2, dtype=torch.float64)
    levels = FeatureLevels.from_sizes(sizes, tokens.device)
    return feature_maps, Memory(tokens, tokens[..., :0], None, valid_ratios, levels)
