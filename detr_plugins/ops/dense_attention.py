"""Dense attention with a CPU fast path. Without AMX, torch's reaches a quarter of AVX-512's peak."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import load_backend
from .linear import IS_AVX512, is_traced

HEAD_DIM_MULTIPLE = 32
MIN_QUERY_KEY_PAIRS = 2**14  # Below this, preparing the operands costs more than the kernel saves.
_INPUT_SCHEMA = "Tensor query, Tensor key, Tensor value, Tensor? attention_mask"
_IS_CPU_KERNEL_FASTER = IS_AVX512 and not torch.cpu._is_amx_tile_supported()


def _run_forward(*inputs: Any) -> Tensor:
    return load_backend("cpu_dense").forward(*inputs)


def _run_backward(*inputs: Any) -> list[Tensor]:
    return load_backend("cpu_dense").backward(*inputs)


def _make_meta_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (query, key, value)]


_library = torch.library.Library("detr_plugins", "FRAGMENT")
_library.define(f"dense_attention({_INPUT_SCHEMA}) -> Tensor")
_library.impl("dense_attention", _run_forward, "CPU")
_library.impl("dense_attention", lambda query, *_: torch.empty_like(query), "Meta")
_library.define(f"dense_attention_backward({_INPUT_SCHEMA}, Tensor grad) -> Tensor[]")
_library.impl("dense_attention_backward", _run_backward, "CPU")
_library.impl("dense_attention_backward", _make_meta_gradients, "Meta")


class DenseAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, attention_mask)
        return torch.ops.detr_plugins.dense_attention(query, key, value, attention_mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.detr_plugins.dense_attention_backward(*ctx.saved_tensors, grad), None


def _should_use_cpu_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (_IS_CPU_KERNEL_FASTER and query.is_cpu) or is_traced():
        return False
    head_dim = query.shape[3]
    return (
        query.dtype != torch.float64
        and head_dim == value.shape[3]
        and head_dim % HEAD_DIM_MULTIPLE == 0
        and query.shape[2] * key.shape[2] >= MIN_QUERY_KEY_PAIRS
    )


def compute_dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` on (batch, heads, tokens, head_dim) tensors.

    `attention_mask` is boolean, and true where a query may attend to a key.
    """
    if not dropout and _should_use_cpu_kernel(query, key, value):
        return DenseAttentionFunction.apply(query, key, value, attention_mask)
    if attention_mask is not None and torch.compiler.is_exporting():
        # In an exported graph, a boolean mask costs three more passes than an additive one.
        attention_mask = torch.where(attention_mask, 0, -torch.inf).to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, attention_mask, dropout)
