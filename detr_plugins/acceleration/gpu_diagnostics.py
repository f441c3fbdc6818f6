"""The measurements of `doctor --gpu`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from ..detectors.detector import SetPredictionDetector
from ..ops.devices import measure_median_seconds
from ..ops.resize import supports_device_resize
from .attention_backends import use_attention_backend
from .execution_plan import make_training_plan
from .optimizer import GuardedOptimWrapper
from .self_check.check_runner import clear_cached_results, describe_device
from .self_check.fallback import select_verified_plan
from .synthetic_batches import make_synthetic_batch
from .tuned_step import TunedStep


def run_gpu_diagnostics(
    detector: SetPredictionDetector, image_size: tuple[int, int] = (800, 1333)
) -> Iterator[tuple[str, str]]:
    """Yield each result's name and text as soon as it is known. This changes the detector's weights."""
    device = next(detector.train().parameters()).device
    yield from describe_device(device).items()
    clear_cached_results()
    requested_plan = replace(
        make_training_plan(detector), device_resize=supports_device_resize(device)
    )
    start_time = time.monotonic()
    yield "requested plan", str(requested_plan)
    plan = select_verified_plan(requested_plan, detector)
    failure = f"FAILED, as logged above; training would use {plan}"
    status = "passed" if plan == requested_plan else failure
    yield "self-check", f"{status}, in {time.monotonic() - start_time:.0f} s"

    parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    wrapper = GuardedOptimWrapper(optimizer=torch.optim.AdamW(parameters, 1e-5, fused=True))
    batch = make_synthetic_batch([image_size] * 2, (7, 7), with_masks=detector.has_instance_masks)
    measure_step = partial(measure_median_seconds, round_count=3, calls_per_round=3)
    with use_attention_backend(detector, plan.attention_backend):
        eager_step = partial(detector.train_step, batch, wrapper)
        eager_ms = 1e3 * measure_step(eager_step, warm_up_count=2)
    height, width = image_size
    yield "eager step", f"{eager_ms:.1f} ms in fp32, for two images of {width}×{height}"
    if plan.tuned_step:
        wrapper.dtype = plan.dtype
        tuned_step = partial(TunedStep(detector, plan, wrapper), batch)
        tuned_ms = 1e3 * measure_step(tuned_step, warm_up_count=3)
        yield "tuned step", f"{tuned_ms:.1f} ms, {eager_ms / tuned_ms:.1f} times as fast"
    if device.type == "cuda":
        yield "peak memory", f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved"
