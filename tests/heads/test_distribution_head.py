import pytest
import torch
from torch.testing import assert_close

from detr_plugins.heads.distribution_head import DistributionHead


@pytest.mark.parametrize("reach", [4, 8])
def test_bin_offsets_follow_the_weighting_function_of_the_paper(reach):
    inner_offsets = [(1 + reach / 2) ** (index / 15) - 1 for index in range(1, 16)]
    expected = [-reach, *(-offset for offset in inner_offsets[::-1]), 0, *inner_offsets, reach]
    head = DistributionHead(3, 8, reach=reach)
    assert_close(head.compute_bin_offsets() * reach, torch.tensor(expected))
