"""Deformable attention alone, forward plus backward, against mmcv's op and deformops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import cv2
import torch
from torch import Tensor

from detr_plugins import load_detector
from detr_plugins.image.decode import read_image
from detr_plugins.layers.deformable_attention import DeformableAttention
from detr_plugins.ops import deformable_attention
from detr_plugins.ops.attention import FeatureLevels
from detr_plugins.ops.backends import find_unsupported_reason

from .context import DEVICE, ON_GPU, BenchmarkContext, Measurement
from .timing import measure_device_ms, measure_ms

SIZES = [(100, 167), (50, 84), (25, 42), (13, 21)]  # from 800×1333
Sizes = list[tuple[int, int]]
BATCH_SIZE = 2 if ON_GPU else 1


def make_initial_locations(sizes: Sizes, query_count: int | None = None) -> Tensor:
    """Return the initial sampling locations, around each feature-map position or random points."""
    axes = [[(torch.arange(n) + 0.5) / n for n in size] for size in sizes]
    centers = torch.cat([torch.cartesian_prod(*pair).flip(1) for pair in axes])
    centers = centers if query_count is None else torch.rand(query_count, 2)
    offsets = DeformableAttention(256, 8).sampling_offsets.bias.detach().view(8, 4, 4, 2)
    locations = centers[:, None, None, None] + offsets / torch.tensor(sizes).flip(1)[:, None]
    return locations.expand(BATCH_SIZE, *locations.shape)


@torch.no_grad()
def compute_trained_locations(weights: str, image: str) -> Tensor:
    """Return the sampling locations of a trained Deformable DETR's last encoder layer."""
    model: Any = load_detector(weights=weights, device=DEVICE)
    explanations = []
    attention = model.transformer.encoder[-1].attention.branch
    attention.register_forward_pre_hook(
        lambda module, inputs: explanations.append(module.explain(*inputs))
    )
    pixels = torch.from_numpy(cv2.resize(read_image(image), (1333, 800))).permute(2, 0, 1)[None]
    model(model.data_preprocessor({"inputs": pixels})["inputs"], mode="tensor")
    return explanations[0].locations.expand(BATCH_SIZE, -1, -1, -1, -1, -1)


def list_operators() -> dict[str, tuple[Callable, torch.dtype]]:
    operators: dict[str, tuple[Callable, torch.dtype]] = {
        "ours": (deformable_attention, torch.float32)
    }
    if not ON_GPU:
        return operators | {
            "reference": (partial(deformable_attention, backend="reference"), torch.float32)
        }
    operators["ours bf16"] = deformable_attention, torch.bfloat16
    if find_unsupported_reason("mmcv", "cuda") is None:
        from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

        operators["mmcv"] = (
            lambda *inputs: MultiScaleDeformableAttnFunction.apply(*inputs, 64),
            torch.float32,
        )
    if find_spec("deformops"):
        from deformops.integrations._ops import run_msda

        operators["deformops"] = partial(run_msda, chunk_step=64, backend=None), torch.float32
    return operators


def make_sampling_patterns(sizes: Sizes, trained: Sequence[str]) -> dict[str, Tensor]:
    torch.manual_seed(0)
    initial_locations = make_initial_locations(sizes)
    patterns = {
        "encoder, initial offsets": initial_locations,
        "encoder, scattered over the map": torch.rand(initial_locations.shape),
        "decoder, 300 queries": make_initial_locations(sizes, 300),
    }
    if trained:
        patterns["encoder, trained offsets"] = compute_trained_locations(*trained)
    return patterns


def make_forward_backward(
    attend: Callable, dtype: torch.dtype, sizes: Sizes, locations: Tensor
) -> Callable:
    levels = FeatureLevels.from_sizes(sizes, DEVICE)
    value = torch.randn(BATCH_SIZE, sum(h * w for h, w in sizes), 8, 32, device=DEVICE, dtype=dtype)
    locations = locations.to(DEVICE).contiguous().clone()
    inputs = [
        tensor.requires_grad_()
        for tensor in (value, locations, torch.rand_like(locations[..., 0]).contiguous())
    ]
    grad = torch.randn(BATCH_SIZE, locations.shape[1], 256, device=DEVICE, dtype=dtype)
    return lambda: torch.autograd.grad(attend(value, *levels[:2], *inputs[1:]), inputs, grad)


def time_attention(context: BenchmarkContext) -> Iterator[Measurement]:
    sizes = (
        [(rows // 10, columns // 10) for rows, columns in SIZES] if context.is_smoke_test else SIZES
    )
    with context.lock_machine(exclusive=True):
        for pattern, locations in make_sampling_patterns(sizes, context.trained).items():
            for contender_name, (attend, dtype) in list_operators().items():
                call = make_forward_backward(attend, dtype, sizes, locations)
                # deformops checks its inputs on the host, so it cannot be replayed.
                duration_ms = (
                    measure_ms(call, 0.2)
                    if contender_name == "deformops"
                    else measure_device_ms(call)
                )
                yield Measurement(f"Attention: {pattern}", contender_name, duration_ms, "ms")
