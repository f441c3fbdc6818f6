"""What a process on the mock GPU calls: the replacement of cuDNN, and the shim's counters."""

import ctypes
import warnings

import torch
from torch._prims_common import suggest_memory_format

_library = torch.library.Library("aten", "IMPL")


def get_count(name):
    """Return one of the counters that cuda_shim.c lists, such as 'captured_launches'."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name).value


def _allocate_output(shape, *operands):
    """Return a convolution's result, at the cost of one launch."""
    is_channels_last = torch.channels_last in map(suggest_memory_format, operands)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=operands[0].dtype, device="cuda", memory_format=layout).zero_()


def _allocate_conv_output(x, weight, stride, padding, dilation):
    assert x.dtype == weight.dtype, (x.dtype, weight.dtype)
    output_size = []
    for axis in (0, -1):  # Each setting has one value, or one for each axis.
        extent = dilation[axis] * (weight.shape[2:][axis] - 1) + 1
        output_size.append((x.shape[2:][axis] + 2 * padding[axis] - extent) // stride[axis] + 1)
    return _allocate_output([len(x), len(weight), *output_size], x, weight)


def _mock_convolution(x, weight, padding, stride, dilation, *_):
    return _allocate_conv_output(x, weight, stride, padding, dilation)


def _mock_convolution_relu(x, weight, bias, stride, padding, dilation, groups):
    return _allocate_conv_output(x, weight, stride, padding, dilation)


def _mock_convolution_add_relu(x, weight, residual, alpha, bias, stride, padding, dilation, groups):
    assert residual.dtype == bias.dtype == x.dtype
    return _allocate_conv_output(x, weight, stride, padding, dilation)


def _mock_convolution_backward(grad, x, weight, *settings):
    assert grad.dtype == x.dtype == weight.dtype
    needs_input, needs_weight, needs_bias = settings[-1]
    return (
        _allocate_output(x.shape, x, weight) if needs_input else None,
        _allocate_output(weight.shape, weight, x) if needs_weight else None,
        grad.sum((0, 2, 3)) if needs_bias else None,
    )


def _mock_batch_norm(x, weight, *_):
    reserve = x.new_empty(0, dtype=torch.uint8)
    return torch.zeros_like(x), torch.empty_like(weight), torch.empty_like(weight), reserve


def _mock_batch_norm_backward(x, grad, weight, *_):
    return torch.zeros_like(x), torch.empty_like(weight), torch.empty_like(weight)


def replace_cudnn():
    """Replace cuDNN's operators by ones that only allocate. Call it before any model runs."""
    operators = {
        "cudnn_convolution": _mock_convolution,
        "cudnn_convolution_relu": _mock_convolution_relu,
        "cudnn_convolution_add_relu": _mock_convolution_add_relu,
        "convolution_backward": _mock_convolution_backward,
        "cudnn_batch_norm": _mock_batch_norm,
        "cudnn_batch_norm_backward": _mock_batch_norm_backward,
    }
    with warnings.catch_warnings(action="ignore"):  # torch warns of each replaced kernel.
        for name, function in operators.items():
            _library.impl(name, function, "CUDA")
    torch.backends.cuda.enable_cudnn_sdp(False)
