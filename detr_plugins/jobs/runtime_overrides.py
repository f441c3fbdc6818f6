"""Config changes that follow from the hardware, or from mmengine's flags."""

import os
from typing import Any

from mmengine import Config

from ..configuration.accessors import get_type_name
from ..configuration.datasets import SPLIT_NAMES
from ..errors import InputError
from ..ops.devices import choose_device
from ..ops.precision import has_native_bf16
from .validation_batch_size import choose_validation_batch_size

# A GPU's throughput grows with the batch size, so the number of workers follows the batch size.
MIN_WORKERS = 8
MAX_WORKERS = 32


def runs_on_gpu(config: Config) -> bool:
    return choose_device(config.get("device")).type == "cuda"


def choose_worker_count(core_count: int, batch_size: int) -> int:
    """Return the loader workers for one GPU, leaving one of its `core_count` cores to the step."""
    return max(min(core_count - 1, max(batch_size, MIN_WORKERS), MAX_WORKERS), 1)


def _count_cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_loader_changes(config: Config) -> dict[str, Any]:
    core_count = _count_cores_per_rank()
    is_on_gpu = runs_on_gpu(config)
    changes = {}
    for key in (f"{split}_dataloader" for split in SPLIT_NAMES):
        if loader := config.get(key):
            batch_size = loader.get("batch_size", 1)
            if key != "train_dataloader" and "batch_size" not in loader:
                batch_size = choose_validation_batch_size(config, is_on_gpu)
                changes[f"{key}.batch_size"] = batch_size
            # On a CPU, the model needs every core.
            default_count = choose_worker_count(core_count, batch_size) if is_on_gpu else 0
            worker_count = loader.get("num_workers", default_count)
            is_persistent = loader.get("persistent_workers", True)
            changes[f"{key}.num_workers"] = worker_count
            changes[f"{key}.persistent_workers"] = worker_count > 0 and is_persistent
            changes[f"{key}.pin_memory"] = is_on_gpu and loader.get("pin_memory", False)
            if get_type_name(loader.get("sampler")) == "TileSampler":
                changes[f"{key}.sampler.stride"] = batch_size * max(worker_count, 1)
    return changes


def get_amp_changes(config: Config) -> dict[str, Any]:
    """Replace the `AmpOptimWrapper` of --amp with `precision`, which keeps the guard and the tuned step."""
    wrapper = dict(config.optim_wrapper)
    if wrapper.get("type") != "AmpOptimWrapper":
        return {}
    if config.get("precision") == "fp32":
        raise InputError("--amp and precision=fp32 contradict each other.")
    device = choose_device(config.get("device"))
    needs_fp16 = device.type == "cuda" and not has_native_bf16(device)
    dtype = wrapper.pop("dtype", None) or ("float16" if needs_fp16 else "bfloat16")
    precision = "fp16" if dtype == "float16" else "bf16"
    wrapper.pop("loss_scale", None)
    return {"optim_wrapper": {**wrapper, "type": "GuardedOptimWrapper"}, "precision": precision}


def get_activation_checkpointing_changes(config: Config) -> dict[str, Any]:
    """Set `with_cp` instead of mmengine's reentrant checkpointing, which DDP does not always support."""
    requested = config.get("activation_checkpointing") or []
    supported = [name for name in ("backbone", "transformer") if name in config.model]
    if requested is True:
        requested = supported
    elif isinstance(requested, str):
        requested = [requested]
    if not set(requested) <= set(supported):
        raise InputError(
            f"activation_checkpointing={requested} is not supported. Use True or any of {supported}."
        )
    return {f"model.{name}.with_cp": True for name in requested}


def get_world_size(config: Config) -> int:
    """Return the number of ranks, which is needed before the process group exists."""
    is_distributed = config.get("launcher", "none") != "none"
    return int(os.environ.get("WORLD_SIZE", 1)) if is_distributed else 1


def describe_total_batch_size(config: Config) -> list[str]:
    """Return a note for the log if the total batch size differs from `auto_scale_lr.base_batch_size`."""
    auto_scale_lr = config.get("auto_scale_lr") or {}
    world_size = get_world_size(config)
    accumulation_steps = config.optim_wrapper.get("accumulative_counts", 1)
    total_batch_size = config.train_dataloader.batch_size * world_size * accumulation_steps
    base_batch_size = auto_scale_lr.get("base_batch_size", total_batch_size)
    if base_batch_size == total_batch_size:
        return []
    scaling = "scaled to match" if auto_scale_lr.get("enable") else "unchanged (see auto_scale_lr)"
    return [
        f"The total batch size is {total_batch_size}, and the recipe's is {base_batch_size}. "
        f"The learning rate is {scaling}."
    ]
