"""The Triton kernels of the fused BatchNorm, against PyTorch's layers in fp64."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from detr_plugins.ops.norms import ACTIVATIONS, RunningStatistics

from ..support.dependencies import require_library
from ..support.runs import run_process


def check_triton_kernels(device):
    from detr_plugins.ops.backends import triton_norms

    torch.manual_seed(0)
    shapes = [(2, 24, 9, 11), (1, 136, 7, 9), (3, 8, 1, 1)]
    for activation, shape in enumerate(shapes):
        channel_count = shape[1]
        x = (torch.randn(shape, device=device) + 5).contiguous(memory_format=torch.channels_last)
        weight, bias, mean, variance = torch.rand(4, channel_count, device=device)
        affine = torch.tensor([1.5, -0.5], device=device) if activation else None
        # As the backward pass of a concatenation gives it: a slice of a wider map.
        wide_grad = torch.randn(shape[0], *shape[2:], 2 * channel_count, device=device)
        grad = wide_grad.movedim(3, 1)[:, 1 : 1 + channel_count]

        leaves = [
            tensor.double().requires_grad_()
            for tensor in (x, weight, bias, affine)
            if tensor is not None
        ]
        expected_statistics = [mean.double(), variance.double()]
        expected = ACTIVATIONS[activation]()(
            F.batch_norm(leaves[0], *expected_statistics, *leaves[1:3], True)
        )
        expected = expected if affine is None else expected * leaves[3][0] + leaves[3][1]
        expected_grads = torch.autograd.grad(expected, leaves, grad.double())

        statistics = RunningStatistics(mean, variance, torch.tensor(4, device=device), 0.1)
        inputs = (x, weight, bias, affine, activation, 1e-5)
        output, moments = triton_norms.forward(*inputs, statistics)
        grads = triton_norms.backward(grad, moments, *inputs)[: len(leaves)]
        assert_close(
            [output, *grads, mean, variance],
            [expected, *expected_grads, *expected_statistics],
            atol=2e-4,
            rtol=1e-4,
            check_dtype=False,
        )
        assert statistics.batch_count == 5


@pytest.mark.slow
def test_interpreted_kernels_equal_pytorch():
    require_library("triton")
    script = f"""
from detr_plugins.ops.backends import triton_norms
from {__name__} import check_triton_kernels
triton_norms.MAX_SUM_PROGRAMS = 3  # Each program then sums several tiles.
check_triton_kernels("cpu")
"""
    run_process(sys.executable, "-c", script, TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_kernels_equal_pytorch():
    check_triton_kernels("cuda")
