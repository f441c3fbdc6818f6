"""mmengine's distributed set-up assumes a GPU for each rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.model import MMDistributedDataParallel, is_model_wrapper
from torch import nn


def init_cpu_process_group() -> None:
    """Start the process group before mmengine would, which first calls `cuda.set_device`."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")


def wrap_in_ddp(model: nn.Module, find_unused_parameters: bool = False) -> Any:
    """Wrap `model` as mmengine's runner does, but without `device_ids`, which need a GPU."""
    return MMDistributedDataParallel(
        model, broadcast_buffers=False, find_unused_parameters=find_unused_parameters
    )


def unwrap_model(model: nn.Module) -> Any:
    return model.module if is_model_wrapper(model) else model


@contextmanager
def single_rank_process_group(device: torch.device) -> Iterator[None]:
    """Open a process group of world size 1, which is enough for DDP to wrap a model."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()  # Skipped after an error, when NCCL could hang.
