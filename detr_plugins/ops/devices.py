"""Choosing, describing and timing a device."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ..errors import InputError, format_count


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Validate the device `name`. The default is a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise InputError(
            f"There is no device {str(name)!r} here. Choose one of {', '.join(available)}."
        ) from error


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), None)
    return f"{name or platform.processor()}, {format_count(torch.get_num_threads(), 'thread')}"


def measure_median_seconds(
    function: Callable[[], object], warm_up_count: int, round_count: int, calls_per_round: int = 1
) -> float:
    """Return the duration of one call. On a GPU, a round's calls overlap, as they do in training."""
    durations = []
    for call_count in [warm_up_count] + [calls_per_round] * round_count:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append((time.perf_counter() - start_time) / calls_per_round)
    return statistics.median(durations[1:])
