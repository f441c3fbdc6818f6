"""A ResNet's convolutions, each on the fastest code path for its device and shape."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .linear import linear


class _ConvReLUFunction(torch.autograd.Function):
    """cuDNN's fused convolution, bias, residual and ReLU, for which torch has no backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: tuple
    ) -> Tensor:
        if residual is None:
            output = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        else:
            output = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
        ctx.save_for_backward(x, weight, output)
        ctx.geometry = geometry
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        stride, padding, dilation, groups = ctx.geometry
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad.contiguous(memory_format=torch.channels_last),
            x,
            weight,
            None,  # bias_sizes
            stride,
            padding,
            dilation,
            False,  # transposed
            (0, 0),  # output_padding
            groups,
            [*ctx.needs_input_grad[:2], False],
        )
        grad_residual = grad if ctx.needs_input_grad[3] else None
        return grad_x, grad_weight, None, grad_residual, None


def _get_geometry(conv: nn.Conv2d) -> tuple:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def _apply_conv_on_cpu(x: Tensor, conv: nn.Conv2d, bias: Tensor | None) -> Tensor:
    if conv.kernel_size == (1, 1):  # With a stride, oneDNN's backward pass is up to 4 times slower.
        return F.conv2d(x[..., :: conv.stride[0], :: conv.stride[1]], conv.weight, bias)
    x = F.conv2d(x, conv.weight, bias, *_get_geometry(conv))
    return x.contiguous(memory_format=torch.channels_last)


def _should_use_matmul(conv: nn.Conv2d) -> bool:
    """Avoid cuDNN in prediction, where it would take milliseconds to plan for each new size."""
    return not conv.training and conv.kernel_size == conv.stride == (1, 1)


def apply_conv(x: Tensor, conv: nn.Conv2d, bias: Tensor | None = None) -> Tensor:
    """Apply `conv` with `bias` instead of its own. The input and the output are channels-last."""
    if _should_use_matmul(conv):
        return linear(x.movedim(1, 3), conv.weight.flatten(1), bias).movedim(3, 1)
    if not x.is_cuda:
        return _apply_conv_on_cpu(x, conv, bias)
    return F.conv2d(x, conv.weight, bias, *_get_geometry(conv))


def apply_conv_relu(x: Tensor, conv: nn.Conv2d, bias: Tensor, residual: Tensor | None) -> Tensor:
    """Return `relu(apply_conv(x, conv, bias) + residual)`."""
    x = x.to(conv.weight.dtype)
    supports_cudnn_fusion = x.is_cuda and x.element_size() == 2 and x.shape[1] % 8 == 0
    if supports_cudnn_fusion and not _should_use_matmul(conv):
        return _ConvReLUFunction.apply(x, conv.weight, bias, residual, _get_geometry(conv))
    x = apply_conv(x, conv, bias)
    return (x if residual is None else x.add_(residual)).relu_()
