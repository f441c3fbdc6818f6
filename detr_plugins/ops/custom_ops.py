"""Deformable attention as PyTorch operators, for autograd, `torch.compile` and FLOP counters."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backends import load_backend

_library = torch.library.Library("detr_plugins", "FRAGMENT")
_FEATURE_SCHEMA = "Tensor value, Tensor shapes, Tensor starts"
_LOCATION_SCHEMA = f"{_FEATURE_SCHEMA}, Tensor locations, Tensor weights, str backend"
# With these inputs, the kernel computes the sampling locations and weights.
_ANCHOR_SCHEMA = f"{_FEATURE_SCHEMA}, Tensor projection, Tensor anchors, str backend"
_BACKWARD_SCHEMA = "Tensor output, Tensor grad"


def split_projection(projection: Tensor, num_heads: int, num_levels: int) -> tuple[Tensor, Tensor]:
    """Return the offsets and the logits, as views of a (batch, queries, 3·samples) projection."""
    sample_count = projection.shape[-1] // 3
    offsets, logits = projection.split([2 * sample_count, sample_count], -1)
    return (
        offsets.unflatten(-1, (num_heads, num_levels, -1, 2)),
        logits.unflatten(-1, (num_heads, num_levels, -1)),
    )


def _make_contiguous(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _run_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, backend: str
) -> Tensor:
    inputs = _make_contiguous(value, shapes, starts, locations, weights)
    return load_backend(backend).forward(*inputs).to(value.dtype)


def _run_anchored_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, projection: Tensor, anchors: Tensor, backend: str
) -> Tensor:
    offsets, logits = split_projection(projection.contiguous(), value.shape[2], len(shapes))
    return load_backend(backend).forward(
        value.contiguous(), shapes, starts, offsets, logits, anchors.contiguous()
    )


def _run_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    backend: str,
    output: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    """Return the gradients of `value`, `locations` and `weights`."""
    _check_determinism(value, backend)
    grad_locations = locations.new_empty(locations.shape)
    grad_weights = weights.new_empty(weights.shape)
    inputs = _make_contiguous(value, shapes, starts, locations, weights, output, grad)
    grad_value = load_backend(backend).backward(*inputs, grad_locations, grad_weights)
    return [grad_value, grad_locations, grad_weights]


def _run_anchored_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    projection: Tensor,
    anchors: Tensor,
    backend: str,
    output: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    """Return the gradients of `value` and `projection`."""
    _check_determinism(value, backend)
    grad_projection = projection.new_empty(projection.shape)
    offsets, logits = split_projection(projection.contiguous(), value.shape[2], len(shapes))
    grad_offsets, grad_logits = split_projection(grad_projection, value.shape[2], len(shapes))
    value, output, grad, anchors = _make_contiguous(value, output, grad, anchors)
    grad_value = load_backend(backend).backward(
        value, shapes, starts, offsets, logits, output, grad, grad_offsets, grad_logits, anchors
    )
    return [grad_value, grad_projection]


def _check_determinism(value: Tensor, backend: str) -> None:
    if not (value.is_cuda and torch.are_deterministic_algorithms_enabled()):
        return
    message = (
        f"The backward pass of deformable_attention with backend={backend!r} uses atomic additions, "
        "so it is not deterministic on a GPU. Train on a CPU, or without deterministic=True."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def _make_meta_output(
    value: Tensor, shapes: Tensor, starts: Tensor, query_input: Tensor, *_: Any
) -> Tensor:
    # `query_input` is the locations or the projection. Both are (batch, queries, ...).
    return value.new_empty(value.shape[0], query_input.shape[1], value.shape[2] * value.shape[3])


def _make_meta_gradients(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    backend: str,
    *_: Any,
) -> list[Tensor]:
    # Only the CPU kernel rounds the gradient of `value` itself, and only to bf16.
    is_rounded = backend == "cpu" and value.dtype == torch.bfloat16
    return [
        value.new_empty(value.shape, dtype=value.dtype if is_rounded else weights.dtype),
        weights.new_empty(locations.shape),
        weights.new_empty(weights.shape),
    ]


def _make_anchored_meta_gradients(
    value: Tensor, shapes: Tensor, starts: Tensor, projection: Tensor, anchors: Tensor, *_: Any
) -> list[Tensor]:
    return [anchors.new_empty(value.shape), projection.new_empty(projection.shape)]


def _define_operator(schema: str, kernel: Callable, meta_kernel: Callable) -> None:
    name = _library.define(schema)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    _library.impl(name, meta_kernel, "Meta")


_define_operator(
    f"deformable_attention({_LOCATION_SCHEMA}) -> Tensor", _run_forward, _make_meta_output
)
_define_operator(
    f"anchored_attention({_ANCHOR_SCHEMA}) -> Tensor", _run_anchored_forward, _make_meta_output
)
_define_operator(
    f"deformable_attention_backward({_LOCATION_SCHEMA}, {_BACKWARD_SCHEMA}) -> Tensor[]",
    _run_backward,
    _make_meta_gradients,
)
_define_operator(
    f"anchored_attention_backward({_ANCHOR_SCHEMA}, {_BACKWARD_SCHEMA}) -> Tensor[]",
    _run_anchored_backward,
    _make_anchored_meta_gradients,
)


class DeformableAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        shapes: Tensor,
        starts: Tensor,
        locations: Tensor,
        weights: Tensor,
        backend: str,
    ) -> Tensor:
        inputs = (value, shapes, starts, locations, weights)
        output = torch.ops.detr_plugins.deformable_attention(*inputs, backend)
        ctx.save_for_backward(*inputs, output)
        ctx.backend = backend
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output = ctx.saved_tensors
        grad_value, grad_locations, grad_weights = (
            torch.ops.detr_plugins.deformable_attention_backward(*inputs, ctx.backend, output, grad)
        )
        return grad_value.to(output.dtype), None, None, grad_locations, grad_weights, None


class AnchoredAttentionFunction(torch.autograd.Function):
    """Deformable attention in Triton around reference points, which get no gradient."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, shapes: Tensor, starts: Tensor, projection: Tensor, anchors: Tensor
    ) -> Tensor:
        inputs = (value, shapes, starts, projection, anchors)
        output = torch.ops.detr_plugins.anchored_attention(*inputs, "triton")
        ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output = ctx.saved_tensors
        grad_value, grad_projection = torch.ops.detr_plugins.anchored_attention_backward(
            *inputs, "triton", output, grad
        )
        return grad_value.to(output.dtype), None, None, grad_projection, None
