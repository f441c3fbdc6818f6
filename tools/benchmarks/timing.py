"""Time and profile a call."""

from collections.abc import Callable

import torch

from detr_plugins.ops.devices import measure_median_seconds

from .context import ON_GPU


def synchronize_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def measure_ms(call: Callable[[], object], seconds: float = 1.2) -> float:
    """Return the median of at least two rounds that last about `seconds` in all, after a warm-up."""
    call_count, warm_up = (3, 4) if ON_GPU else (1, 0)
    estimated_seconds = measure_median_seconds(
        call, warm_up, 1, call_count
    )  # On a CPU, the heap grows for two steps.
    return 1e3 * measure_median_seconds(
        call, 0, max(round(seconds / estimated_seconds / call_count), 2), call_count
    )


def measure_device_ms(call: Callable[[], object]) -> float:
    """Time one operator. A GPU replays it as a CUDA graph, which excludes the launch overhead."""
    if not ON_GPU:
        return measure_ms(call, seconds=0.2)
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    synchronize_device()
    with torch.cuda.stream(stream):
        call()
        graph.capture_begin()
        for _ in range(5):
            call()
        graph.capture_end()
    synchronize_device()
    return measure_ms(graph.replay, seconds=0.02) / 5


def print_profile(call: Callable[[], object], call_count: int = 3, row_count: int = 70) -> None:
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CUDA if ON_GPU else activity.CPU]) as profile:
        for _ in range(call_count):
            call()
        synchronize_device()
    clock = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    events = [
        (getattr(event, clock) / 1e3 / call_count, event.count / call_count, event.key)
        for event in profile.key_averages()
    ]
    print(
        f"{sum(event[0] for event in events):8.2f} ms in {sum(event[1] for event in events):.0f} launches"
    )
    for duration, count, name in sorted(events, reverse=True)[:row_count]:
        print(f"{duration:8.2f} ms {count:5.0f}  {name.replace('at::native::', '')[:130]}")
