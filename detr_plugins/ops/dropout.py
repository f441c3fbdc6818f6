"""Dropout on a CPU as a PyTorch operator. PyTorch's own draws one random number at a time."""

from typing import Any

import torch
from torch import Tensor

from .backends import load_backend


def _run_dropout(x: Tensor, gate: Tensor | None, seed: Tensor, probability: float) -> Tensor:
    """Apply dropout, and also zero the elements whose `gate` is not positive."""
    return load_backend("cpu_dropout").apply_dropout(x, gate, seed, probability)


_library = torch.library.Library("detr_plugins", "FRAGMENT")
_library.define("dropout(Tensor x, Tensor? gate, Tensor seed, float probability) -> Tensor")
_library.impl("dropout", _run_dropout, "CPU")
_library.impl("dropout", lambda x, *_: x.new_empty(x.shape), "Meta")


def supports_dropout_kernel(x: Tensor, probability: float) -> bool:
    return x.device.type == "cpu" and 0 < probability < 1


class DropoutFunction(torch.autograd.Function):
    """Dropout, after a ReLU if `apply_relu`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, apply_relu: bool) -> Tensor:
        seed = torch.randint(2**62, (), device="cpu")
        output = torch.ops.detr_plugins.dropout(x, x if apply_relu else None, seed, probability)
        ctx.save_for_backward(output if apply_relu else None, seed)
        ctx.probability = probability
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gate, seed = ctx.saved_tensors
        return torch.ops.detr_plugins.dropout(grad, gate, seed, ctx.probability), None, None
