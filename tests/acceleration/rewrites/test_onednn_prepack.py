from copy import deepcopy

import pytest
import torch

from detr_plugins.acceleration.rewrites.conv_bn_fusion import merge_conv_bn_branches
from detr_plugins.acceleration.rewrites.onednn_prepack import PrepackedConv, prepack_convolutions

from .blocks import assert_relative_error, make_random_block


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_prepacked_block_equals_the_fp64_original_at_each_size(seed):
    block = make_random_block(seed, 24)
    block(torch.randn(2, 4, 6, 6))  # Updates the running statistics.
    reference = deepcopy(block.eval()).double()
    merge_conv_bn_branches(block)
    prepack_convolutions(block)
    has_gelu = seed % 8 == 7
    assert any(isinstance(module, PrepackedConv) for module in block.modules()) or has_gelu
    for shape in ((1, 4, 9, 7), (2, 4, 16, 20), (1, 4, 9, 7)):
        x = torch.randn(shape)
        assert_relative_error(block(x), reference(x.double()), 2e-6)
