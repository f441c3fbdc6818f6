"""Converting between 16-bit features and the fp32 that coordinates, costs and losses need."""

import platform

import torch
from torch import Tensor


def upcast_to_fp32(tensor: Tensor) -> Tensor:
    """Convert to fp32, but keep fp64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context without autocast on the device of `tensor`."""
    return torch.autocast(tensor.device.type, enabled=False)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bf16, rather than emulating it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_instructions = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's fused convolutions can be used for `dtype` on this machine.

    They are tested on x86-64 only. Arm builds of torch have oneDNN too, but torch skips its fusions.
    """
    is_tested = platform.machine() in ("x86_64", "AMD64") and platform.system() != "Darwin"
    if not (is_tested and torch.backends.mkldnn.is_available()):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and has_native_bf16(torch.device("cpu"))
    )


def autocast(device: torch.device, dtype: torch.dtype, cache: bool = True) -> torch.autocast:
    """Return a mixed-precision context, disabled for fp32. `cache` keeps the cast weights."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=cache)
