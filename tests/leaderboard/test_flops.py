import pytest
import torch

from detr_plugins.backbones.depatch_pvt import DePatchPVT
from detr_plugins.layers.attention import QuerySelfAttention
from detr_plugins.leaderboard.flops import count_multiply_adds


@torch.no_grad()
def test_count_includes_attention_projections_and_products():
    queries = torch.randn(1, 10, 16)
    attention = QuerySelfAttention(16, 2, 0.0)
    actual = count_multiply_adds(attention, lambda: attention(queries, queries, None))
    assert actual == 4 * 10 * 16 * 16 + 2 * 10 * 10 * 16


@torch.no_grad()
def test_count_with_bilinear_sampling_matches_dpt_paper():
    backbone = DePatchPVT().eval()
    actual = count_multiply_adds(backbone, lambda: backbone(torch.randn(1, 3, 224, 224)))
    assert actual == pytest.approx(2.1e9, abs=0.06e9)
