"""The CPU's rewritten layers, against the original ones."""

from copy import deepcopy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from detr_plugins.acceleration.rewrites.conv_block_adapter import ConvBlock
from detr_plugins.acceleration.rewrites.cpu_fast_paths import apply_cpu_fast_paths
from detr_plugins.ops.norms import FusedNormFunction, supports_fused_norm

from .blocks import assert_relative_error, make_random_block


@pytest.mark.parametrize("seed", range(16))
def test_fused_norm_equals_pytorch_in_output_gradients_and_statistics(seed, monkeypatch):
    kernel = Mock(wraps=FusedNormFunction.apply)
    monkeypatch.setattr(FusedNormFunction, "apply", kernel)
    generator = np.random.default_rng(seed)
    channel_count = int(generator.choice([8, 21, 32, 48, 96]))
    is_multithreaded = seed in (2, 5)
    size = (80, 96) if is_multithreaded else generator.choice([5, 8, 12], 2)
    block = make_random_block(seed, channel_count)
    reference = deepcopy(block).double()
    apply_cpu_fast_paths(block)
    x = (torch.randn(2, 4, *size) + 3).contiguous(memory_format=torch.channels_last)
    # As the backward pass of a concatenation gives it: a slice of a wider map.
    grad = torch.randn(2, *size, channel_count + 32).movedim(3, 1)[:, 32:]
    results = []
    for model, dtype in ((block, torch.float32), (reference, torch.float64)):
        leaf = x.to(dtype).requires_grad_()
        output = model(leaf)
        grad_x, *grads = torch.autograd.grad(output, [leaf, *model.parameters()], grad.to(dtype))
        norm_grads = torch.cat([gradient for gradient in grads if gradient.ndim == 1])
        results.append([output, grad_x, norm_grads, *model.buffers()])
    for actual, expected in zip(*results, strict=True):
        assert_relative_error(actual.double(), expected.double(), 2e-5)

    norm_count = sum(isinstance(module, nn.BatchNorm2d) for module in reference.modules())
    assert kernel.call_count == (norm_count if supports_fused_norm(results[0][0]) else 0)
    assert kernel.called or not is_multithreaded
    if seed % 8 not in (0, 7):  # A CSPRepLayer's sum comes before its SiLU, and GELU has no kernel.
        assert isinstance(ConvBlock.from_module(block[0]).activation, nn.Identity)


def test_strided_pointwise_convolution_runs_with_stride_one():
    convolution = nn.Conv2d(4, 8, 1, stride=2)
    images = torch.randn(2, 4, 7, 10)
    expected = convolution(images)
    apply_cpu_fast_paths(convolution)
    assert convolution.stride == (1, 1)
    assert_relative_error(convolution(images), expected, 1e-6)


def test_depthwise_convolution_keeps_fp32_weights_under_autocast():
    convolution = nn.Conv2d(8, 8, 3, groups=8, bias=False)
    images = torch.randn(2, 8, 7, 10)
    expected = convolution(images)
    apply_cpu_fast_paths(convolution)
    with torch.autocast("cpu", torch.bfloat16):
        assert_relative_error(convolution(images), expected, 1e-6)
