"""Linear layers with a fast path for AVX-512, which is oneDNN's 1×1 convolution.

MKL, which PyTorch uses for fp32, keeps to narrower instructions on AMD's processors. In bf16,
the convolution saves the pass that copies the bias into the output.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ROW_COUNT = 512  # Below this, reordering the weights costs more than the convolution saves.


def is_traced() -> bool:
    """Return whether a compiler or an exporter is tracing. Those get torch's standard operators."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _multiply_by_conv(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    feature_map = rows.contiguous()[None, :, None].movedim(3, 1)  # (1, channels, rows, 1)
    output = F.conv2d(feature_map, weight[:, :, None, None], bias)
    return output.movedim(1, 3).reshape(len(rows), -1)


class _ConvLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        # Detached, because autograd forbids modifying a view from a custom function in place.
        return _multiply_by_conv(rows, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            _multiply_by_conv(grad, weight.T) if needs_rows_grad else None,
            grad.T @ rows if needs_weight_grad else None,
            grad.sum(0) if needs_bias_grad else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` on the fastest code path."""
    if not (IS_AVX512 and x.is_cpu) or is_traced():
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        is_supported_dtype = weight.dtype == torch.get_autocast_dtype("cpu")
    else:
        is_supported_dtype = weight.dtype == x.dtype == torch.float32
    if not is_supported_dtype or x.numel() < MIN_ROW_COUNT * x.shape[-1]:
        return F.linear(x, weight, bias)
    output = _ConvLinearFunction.apply(x.flatten(0, -2).to(weight.dtype), weight, bias)
    return output if x.ndim == 2 else output.view(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
