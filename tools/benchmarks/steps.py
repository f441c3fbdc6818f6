"""Training steps, prediction and the backbone. One process measures one contender."""

import resource
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .contenders import Contender, HuggingFaceContender, make_batch
from .context import COCO_INPUT_SIZE, ON_GPU, BenchmarkContext, Measurement
from .rfdetr_package import RfdetrContender
from .timing import measure_ms, print_profile

REAL_TIME_SIZE = (640, 640)
RF_DETR_NANO_SIZE = (384, 384)
# The batch size, the image size and the box count of an image.
CASES = {
    "usual": [(2 if ON_GPU else 1, COCO_INPUT_SIZE, 7)],
    "large": [(8, COCO_INPUT_SIZE, 7)],
    "square": [(16 if ON_GPU else 2, REAL_TIME_SIZE, 7)],
    "nano": [(4 if ON_GPU else 2, RF_DETR_NANO_SIZE, 7)],
    "nano masks": [(4 if ON_GPU else 2, (312, 312), 7)],
    "masks": [(2 if ON_GPU else 1, (1024, 1024), 7)],
    "odd": [(2, (96, 128), 7), (1, (320, 2000), 0), (16, (160, 224), 7), (1, (480, 640), 500)],
}


def _build_contender(context: BenchmarkContext, contender_name: str, name: str) -> Any:
    if contender_name.startswith("rfdetr"):
        return RfdetrContender(contender_name, name)
    return (
        HuggingFaceContender(context, contender_name, name)
        if contender_name.endswith("transformers")
        else Contender(context, contender_name, name)
    )


def _time_calls(
    context: BenchmarkContext,
    contender_name: str,
    make_calls: Callable[[Contender], dict[str, Callable]],
    name: str,
) -> Iterator[Measurement]:
    """Time each call. It first runs under the shared lock, so compilation blocks no other process."""
    with context.lock_machine(exclusive=False):
        contender = _build_contender(context, contender_name, name)
        calls = make_calls(contender)
        for call in calls.values():
            call()
        torch.cuda.empty_cache()  # Other processes need the memory while this one waits.
    with context.lock_machine(exclusive=True):
        for row, call in calls.items():
            yield Measurement(
                row, contender.label, measure_ms(call, 0 if context.is_smoke_test else 1.2), "ms"
            )
            if context.profile and contender_name == "ours":
                print_profile(call)
    if len(calls) == 1:
        rss_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_bytes = torch.cuda.max_memory_reserved() if ON_GPU else rss_bytes
        yield Measurement(f"{row}, memory", contender.label, peak_bytes / 2**30, "GiB")


def make_training_steps(
    context: BenchmarkContext, contender: Contender, name: str, cases: str
) -> dict[str, Callable]:
    """Return a training step for each case, by row name."""
    calls = {}
    for batch_size, size, box_count in CASES[cases]:
        row = f"Training step: {name}, batch {batch_size}, {size[0]}×{size[1]}, {box_count} boxes"
        has_fixed_size = cases in ("square", "masks", "nano", "nano masks")
        batch = make_batch(
            batch_size,
            context.scale_size(size),
            box_count,
            not has_fixed_size,
            masks="masks" in cases,
        )
        calls[row] = contender.make_training_step(batch)
    return calls


def time_training_step(
    context: BenchmarkContext, contender_name: str, name: str, cases: str
) -> Iterator[Measurement]:
    return _time_calls(
        context,
        contender_name,
        lambda contender: make_training_steps(context, contender, name, cases),
        name,
    )


def time_prediction(
    context: BenchmarkContext,
    contender_name: str,
    name: str,
    size: tuple[int, int] = COCO_INPUT_SIZE,
) -> Iterator[Measurement]:
    def make_calls(contender: Contender) -> dict[str, Callable]:
        batches = {
            batch_size: make_batch(batch_size, context.scale_size(size), 0)
            for batch_size in ((1, 8) if ON_GPU else (1,))
        }
        return {
            f"Prediction: {name}, batch {batch_size}": contender.make_prediction_step(batch)
            for batch_size, batch in batches.items()
        }

    return _time_calls(context, contender_name, make_calls, name)


def time_backbone(context: BenchmarkContext, contender_name: str) -> Iterator[Measurement]:
    def make_calls(contender: Contender) -> dict[str, Callable]:
        return {
            "Backbone: DPT-Tiny against PVT-Tiny, batch 2": contender.make_backbone_step(
                context.scale_size((800, 1344))
            )
        }

    return _time_calls(context, contender_name, make_calls, "retinanet_dpt_tiny")
