import numpy as np
import pytest
import torch
import torch.nn.functional as F

from detr_plugins.ops import dense_attention
from detr_plugins.ops.dense_attention import DenseAttentionFunction, compute_dense_attention


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_cpu_kernel_equals_pytorch_in_output_and_gradients(seed, monkeypatch):
    monkeypatch.setattr(dense_attention, "_IS_CPU_KERNEL_FASTER", True)
    monkeypatch.setattr(dense_attention, "MIN_QUERY_KEY_PAIRS", 1)
    generator = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dtype, tolerance = [(torch.float32, 3e-6), (torch.bfloat16, 2.5e-3)][seed % 2]
    batch_size, num_heads = generator.integers(1, 4, 2)
    query_count, key_count = generator.integers(2, 90, 2)
    head_dim = generator.choice([32, 64])
    input_scale = generator.choice([1, 3])
    inputs = [
        input_scale * torch.randn(batch_size, token_count, num_heads, head_dim)
        for token_count in (query_count, key_count, key_count)
    ]
    inputs = [tensor.to(dtype).transpose(1, 2).requires_grad_() for tensor in inputs]
    mask_shape = [
        None,
        (query_count, key_count),
        (batch_size, 1, 1, key_count),
        (batch_size, num_heads, query_count, key_count),
    ][seed // 3]
    mask = mask_shape and (torch.rand(mask_shape) < 0.6).index_fill(-1, torch.tensor(1), True)

    output = compute_dense_attention(*inputs, mask)
    expected_output = F.scaled_dot_product_attention(*(tensor.double() for tensor in inputs), mask)
    assert "DenseAttention" in str(output.grad_fn)
    grad = torch.randn_like(output)
    results = [
        (tensor, *torch.autograd.grad(tensor, inputs, grad.to(tensor)))
        for tensor in (output, expected_output)
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_nan_in_a_query_propagates_to_its_output_row():
    query, key, value = torch.randn(3, 1, 1, 40, 32)
    query[0, 0, 7, 3] = torch.nan
    is_nan = DenseAttentionFunction.apply(query, key, value, None).isnan().all(3).flatten()
    assert is_nan.nonzero().tolist() == [[7]]
