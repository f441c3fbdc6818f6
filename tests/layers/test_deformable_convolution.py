import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import deform_conv2d

from detr_plugins.layers.deformable_convolution import DeformableConv


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("stride", "output_size"), [(1, (7, 9)), (2, (4, 5))])
def test_outputs_and_gradients_match_torchvision(stride, output_size, backend):
    torch.manual_seed(0)
    conv = DeformableConv(6, stride, backend).double()
    shapes = (2, 6, 7, 9), (2, 18, *output_size), (2, 9, *output_size)
    x, offsets, modulation = (2 * torch.randn(shape).double().requires_grad_() for shape in shapes)
    actual = conv(x, offsets, modulation)
    expected = deform_conv2d(x, offsets, conv.weight, None, stride, 1, mask=modulation)
    assert_close(actual, expected)
    inputs = x, offsets, modulation, conv.weight
    actual_gradients = torch.autograd.grad(actual.square().sum(), inputs)
    assert_close(actual_gradients, torch.autograd.grad(expected.square().sum(), inputs))
