"""The deformable attention modules of a model: their shapes, and the backends that run them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import nn

from ..layers.deformable_convolution import DeformableConv
from ..layers.depatch import DePatch
from ..ops.backends import choose_backend, find_unsupported_reason
from ..transformers.protocols import HasBackend


class AttentionShape(NamedTuple):
    num_heads: int
    head_dim: int
    num_levels: int
    num_points: int
    backend: str  # As configured, so it may be 'auto'.


def _list_modules_with_backend(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, HasBackend)]


def list_attention_shapes(model: nn.Module) -> list[AttentionShape]:
    shapes = set()
    for module in _list_modules_with_backend(model):
        if isinstance(module, DePatch):
            channel_count = module.locator.projection.in_channels
            shapes.add(AttentionShape(1, channel_count, 1, 1, module.backend))
        elif isinstance(module, DeformableConv):
            shapes.add(AttentionShape(1, module.in_channels, 1, 1, module.backend))
        elif hasattr(module, "attention_weights"):
            head_dim = module.attention_weights.in_features // module.num_heads
            shape = AttentionShape(
                module.num_heads, head_dim, module.num_levels, module.num_points, module.backend
            )
            shapes.add(shape)
    return sorted(shapes)


def list_attention_backends(model: nn.Module) -> list[str]:
    device_type = next(model.parameters()).device.type
    modules = _list_modules_with_backend(model)
    return sorted({choose_backend(module.backend, device_type) for module in modules})


def list_auto_backend_modules(model: nn.Module) -> list[Any]:
    return [module for module in _list_modules_with_backend(model) if module.backend == "auto"]


def use_attention_backend(model: nn.Module, backend: str | None) -> AbstractContextManager:
    """Temporarily replace 'auto' with `backend` in `model`. Copies made meanwhile keep it."""
    return override_backend(list_auto_backend_modules(model), backend)


@contextmanager
def override_backend(modules: Sequence[Any], backend: str | None) -> Iterator[None]:
    """Temporarily set `backend` on `modules`, which come from `list_auto_backend_modules`."""
    for module in modules:
        module.backend = backend or "auto"
    try:
        yield
    finally:
        for module in modules:
            module.backend = "auto"


def describe_mmcv_attention(device_type: str) -> str:
    """Name the code that mmcv's module runs. On a GPU without its compiled ops, that is the shim."""
    if device_type != "cuda":
        return "mmcv PyTorch"
    if find_unsupported_reason("mmcv", device_type) is None:
        return "mmcv CUDA"
    return f"detr-plugins {choose_backend('auto', device_type)} (stand-in)"
