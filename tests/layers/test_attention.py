import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from detr_plugins.layers.attention import (
    QuerySelfAttention,
    compute_low_precision_attention,
    scaled_dot_product_attention,
)

from ..support.models import build_with_overrides


def test_attention_dropout_zeroes_some_probabilities_and_scales_the_rest():
    query, key = torch.randn(2, 3, 1, 60, 8)
    value = torch.eye(60).expand(3, 1, -1, -1)
    attention_mask = torch.rand(3, 1, 1, 60) < 0.7
    probabilities = F.scaled_dot_product_attention(query, key, value, attention_mask)[:, 0]
    actual = scaled_dot_product_attention(query, key, value, attention_mask, 0.25)
    assert_close(actual, probabilities * (actual > 0) / 0.75)
    assert (actual > 0).sum() / (probabilities > 0).sum() == pytest.approx(0.75, abs=0.02)


def test_bf16_cpu_fast_path_matches_pytorch_outputs_and_gradients():
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 50, 16).bfloat16().float().requires_grad_()
    output_gradient = torch.randn(2, 50, 64)
    expected = F.scaled_dot_product_attention(*inputs).transpose(1, 2).flatten(2)
    actual = compute_low_precision_attention(*inputs.bfloat16(), None, 0.0).float()
    assert_close(actual, expected, atol=0.02, rtol=0)
    actual_gradient = torch.autograd.grad(actual, inputs, output_gradient)
    expected_gradient = torch.autograd.grad(expected, inputs, output_gradient)
    assert_close(actual_gradient, expected_gradient, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["rtdetr_v2_r18", "dfine_s"])
def test_real_time_self_attention_is_initialized_like_multihead_attention(name):
    model = build_with_overrides(name)
    reference = nn.MultiheadAttention(64, 8)
    attentions = [module for module in model.modules() if isinstance(module, QuerySelfAttention)]
    assert len(attentions) == 3  # One in the neck, and two in the decoder.
    for attention in attentions:
        assert_close(
            attention.output.weight.std(), reference.out_proj.weight.std(), rtol=0.05, atol=0
        )
        assert_close(
            attention.inputs.weight.std(), reference.in_proj_weight.std(), rtol=0.05, atol=0
        )
