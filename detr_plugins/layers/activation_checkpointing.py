"""Non-reentrant activation checkpointing, which DDP supports."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def _forward_with_checkpointing(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(module).forward, module)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def enable_activation_checkpointing(module: nn.Module) -> None:
    """Make `module` recompute its activations in the backward pass instead of storing them."""
    module.forward = partial(_forward_with_checkpointing, module)


def has_activation_checkpointing(model: nn.Module) -> bool:
    return any(
        getattr(module.forward, "func", None) is _forward_with_checkpointing
        for module in model.modules()
    )


def replace_reentrant_checkpoints(backbone: nn.Module) -> None:
    """Switch MMDetection's blocks with `with_cp=True` to non-reentrant checkpointing."""
    for block in backbone.modules():
        if block is not backbone and getattr(block, "with_cp", False) is True:
            vars(block)["with_cp"] = False
            enable_activation_checkpointing(block)
