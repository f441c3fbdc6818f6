import pytest
import torch
import torch.nn.functional as F

from detr_plugins.ops import linear
from detr_plugins.ops.precision import autocast


@pytest.mark.parametrize("input_shape", [(600, 24), (3, 200, 24)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolution_fast_path_equals_a_linear_layer(input_shape, dtype, monkeypatch):
    monkeypatch.setattr(linear, "IS_AVX512", True)
    shapes = (input_shape, (10, 24), (10,))
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    with autocast(torch.device("cpu"), dtype):
        output = linear.linear(*inputs)
    expected_output = F.linear(*(tensor.double() for tensor in inputs))
    assert "ConvLinear" in str((output.grad_fn, output.grad_fn.next_functions))
    grad = torch.randn_like(output)
    results = [
        (tensor, *torch.autograd.grad(tensor, inputs, grad.to(tensor)))
        for tensor in (output, expected_output)
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 2 * torch.finfo(dtype).resolution * expected.norm()
