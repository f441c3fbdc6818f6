import pytest
import torch
from torch import nn

from detr_plugins.ops.convolutions import apply_conv_relu

# Kernel size, stride, padding, dilation and groups.
GEOMETRIES = [(3, 1, 1, 1, 1), (3, 2, 1, 1, 1), (3, 1, 2, 2, 1), (3, 1, 1, 1, 2)]
GEOMETRIES += [(1, 1, 0, 1, 1), (1, 2, 0, 1, 1), (7, 2, 3, 1, 1)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(5, 8), (27, 41)])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_every_code_path_equals_conv2d_in_output_and_gradients(geometry, size, training):
    conv = nn.Conv2d(128, 10, *geometry).train(training)
    x = torch.randn(2, 128, *size).contiguous(memory_format=torch.channels_last).requires_grad_()
    residual = torch.randn_like(conv(x), requires_grad=True)
    grad = torch.randn_like(residual)

    def append_gradients(output):
        return output, *torch.autograd.grad(output, (x, conv.weight, residual), grad)

    actual_results = append_gradients(apply_conv_relu(x, conv, conv.bias.detach(), residual))
    expected_results = append_gradients((conv(x) + residual).relu())
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).norm() < 1e-5 * expected.norm()
