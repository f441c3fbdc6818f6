"""Chooses the layers of an INT8 export that stay in fp32, with few validation runs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from .comparison import ImageOutputs, compute_output_error
from .quantization import Layer

MAX_GROUP_COUNT = 16

type Layers = tuple[Layer, ...]


def rank_layer_groups(
    layers: Sequence[Layer], run_quantized: Callable[[Layers], list[ImageOutputs]]
) -> list[Layers]:
    """Return groups of consecutive layers, the most sensitive first.

    Sensitivity is the output error with only that group in INT8, for each multiply-add in it. So a
    group that gains little speed from INT8 is left in fp32 before one that gains much.

    Args:
        run_quantized: Returns the outputs for a few images, with the given layers in INT8.
    """
    group_count = min(MAX_GROUP_COUNT, len(layers))
    groups = [
        tuple(layers[index] for index in indices.tolist())
        for indices in np.array_split(np.arange(len(layers)), group_count)
    ]
    expected_outputs = run_quantized(())

    def measure_sensitivity(group: Layers) -> float:
        error = sum(map(compute_output_error, expected_outputs, run_quantized(group)))
        return error / sum(layer.multiply_adds for layer in group)

    return sorted(groups, key=measure_sensitivity, reverse=True)


def select_int8_layers(
    layers: Sequence[Layer],
    run_quantized: Callable[[Layers], list[ImageOutputs]],
    checks: Sequence[Callable[[Layers], bool]],
) -> Layers:
    """Return as many layers as pass all `checks` in INT8, which may be none.

    The first check bisects the number of fp32 groups. The others only confirm its result.

    Args:
        run_quantized: As for `rank_layer_groups`.
        checks: Each returns whether the AP is kept with the given layers in INT8. A check can be
            called twice with the same layers, so it should cache its results.
    """
    if all(check(tuple(layers)) for check in checks):
        return tuple(layers)
    groups = rank_layer_groups(layers, run_quantized)
    candidates = [sum(groups[count:], ()) for count in range(1, len(groups))]
    first_index = bisect_left(candidates, True, key=checks[0])
    for candidate in candidates[first_index:]:
        if all(check(candidate) for check in checks):
            return candidate
    return ()
