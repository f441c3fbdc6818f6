"""Allocator settings that have no public torch API. The user's environment variables take precedence."""

import ctypes
import os
import platform

import torch

# The parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_host_memory() -> None:
    """Stop glibc from unmapping large freed tensors, whose page faults cost more than most ops."""
    is_user_configured = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_user_configured:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never trim: a step frees more than any threshold.
    # oneDNN caches 1,024 primitives. With varying image sizes, they fragment the heap without bound.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def use_expandable_gpu_memory() -> None:
    """Enable expandable segments. Otherwise each larger CUDA graph adds its memory to the shared pool."""
    is_user_configured = (
        "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    )
    if platform.system() == "Linux" and not is_user_configured:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
