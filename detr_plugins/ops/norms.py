"""BatchNorm in training mode with its activation, as an operator with Numba and Triton kernels."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .backends import load_backend

ACTIVATIONS = nn.Identity, nn.ReLU, nn.SiLU  # The kernels take an index in this list.
_BACKEND_MODULES = {"CPU": "cpu_norms", "CUDA": "triton_norms"}
_INPUT_SCHEMA = "Tensor x, Tensor weight, Tensor bias, Tensor? affine, int activation, float eps"
_STATISTICS_SCHEMA = "Tensor(a!) mean, Tensor(b!) variance, Tensor(c!) batch_count, float momentum"


class RunningStatistics(NamedTuple):
    """A BatchNorm's buffers, which the forward pass updates."""

    mean: Tensor
    variance: Tensor
    batch_count: Tensor
    momentum: float


def _run_forward(module_name: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    statistics = RunningStatistics(*arguments[-4:])
    return load_backend(module_name).forward(*arguments[:-4], statistics)


def _run_backward(module_name: str, *arguments: Any) -> list[Tensor]:
    return load_backend(module_name).backward(*arguments)


_library = torch.library.Library("detr_plugins", "FRAGMENT")
_library.define(f"fused_norm({_INPUT_SCHEMA}, {_STATISTICS_SCHEMA}) -> (Tensor, Tensor)")
_library.define(f"fused_norm_backward(Tensor grad, Tensor moments, {_INPUT_SCHEMA}) -> Tensor[]")
for _dispatch_key, _module_name in _BACKEND_MODULES.items():
    _library.impl("fused_norm", partial(_run_forward, _module_name), _dispatch_key)
    _library.impl("fused_norm_backward", partial(_run_backward, _module_name), _dispatch_key)


def supports_fused_norm(x: Tensor) -> bool:
    row_count = x.numel() // x.shape[1]
    if x.is_cuda:
        return x.dtype != torch.float64 and row_count > 1
    positions_per_row = load_backend("cpu_norms").count_positions_per_row(x.shape[1])
    fills_vectors = row_count % positions_per_row == 0
    return x.dtype in (torch.float32, torch.bfloat16) and row_count > 1 and fills_vectors


class FusedNormFunction(torch.autograd.Function):
    """scale · activation(norm(x)) + shift, where `affine` holds that scale and shift, if any."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        affine: Tensor | None,
        activation: int,
        eps: float,
        statistics: RunningStatistics,
    ) -> Tensor:
        inputs = (x, weight, bias, affine)
        y, moments = torch.ops.detr_plugins.fused_norm(*inputs, activation, eps, *statistics)
        ctx.save_for_backward(moments, *inputs)
        ctx.settings = (activation, eps)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, grad_affine = torch.ops.detr_plugins.fused_norm_backward(
            grad, *ctx.saved_tensors, *ctx.settings
        )
        grad_affine = grad_affine if ctx.needs_input_grad[3] else None
        return *grads, grad_affine, None, None, None
