"""Deformable attention: the reference against the definition, and each backend against the reference."""

import itertools
import math
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from detr_plugins.ops import backends, deformable_attention
from detr_plugins.ops.attention import (
    FeatureLevels,
    attend_around_anchors,
    compute_locations_and_weights,
)
from detr_plugins.ops.custom_ops import AnchoredAttentionFunction, DeformableAttentionFunction

from ..support.runs import run_process


class Case(NamedTuple):
    sizes: list[tuple[int, int]]
    batch_size: int
    query_count: int | None  # None for one query at each pixel
    num_heads: int
    head_dim: int
    num_points: int


TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.5e-2,
}
CASES = [
    Case([(5, 7), (3, 3), (1, 1)], 2, 9, 3, 5, 3),
    Case([(19, 21), (5, 3)], 1, None, 2, 16, 4),
    Case([(1, 70)], 1, None, 1, 40, 1),
    Case([(2, 2)], 65, 1, 1, 1, 2),
]
LARGE_CASES = [
    Case([(50, 83), (25, 42), (13, 21), (7, 11)], 2, None, 8, 32, 4),
    Case([(9, 13)], 2, 200, 1, 320, 1),
]
# The interpreter is slow. The second case is still larger than a tile's window, along both axes.
INTERPRETER_CASES = [
    CASES[0],
    Case([(10, 13), (3, 2)], 1, None, 2, 16, 4),
    Case([(1, 35)], 1, None, 1, 40, 1),
]


def make_inputs(case, dtype=torch.float32, device="cpu"):
    """Return the value, levels, anchors and projection.

    Offsets are several pixels long, so that some leave the map and some leave a tile's window.
    """
    axes = [[(torch.arange(length) + 0.5) / length for length in size] for size in case.sizes]
    pixel_centers = torch.cat([torch.cartesian_prod(*pair).flip(1) for pair in axes])
    anchors = pixel_centers if case.query_count is None else torch.rand(case.query_count, 2)
    anchors = anchors[None, :, None].expand(case.batch_size, -1, len(case.sizes), -1).contiguous()
    sample_count = case.num_heads * len(case.sizes) * case.num_points
    projection = torch.randn(*anchors.shape[:2], 3 * sample_count)
    projection[..., : 2 * sample_count] *= 0.3 + 4 * torch.rand(*anchors.shape[:2], 1) ** 2
    value = torch.randn(case.batch_size, len(pixel_centers), case.num_heads, case.head_dim)
    jitter = 1e-3 * torch.randn_like(anchors)  # On the pixel grid, the gradient is discontinuous.
    return (
        value.to(device, dtype),
        FeatureLevels.from_sizes(case.sizes, device),
        (anchors + jitter).to(device),
        projection.to(device, dtype),
    )


def compute_output_and_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output, *torch.autograd.grad(output, inputs, grad.to(output))]


def assert_results_close(actual_results, expected_results, tolerance):
    for index, (actual, expected) in enumerate(zip(actual_results, expected_results, strict=True)):
        error = (actual.double() - expected).abs()
        # Among so many samples, rounding moves a few across a pixel's edge.
        if index > 1 and error.numel() > 10**5:
            error = error.clamp(max=error.flatten().kthvalue(error.numel() - 30).values)
        assert error.norm() <= tolerance * expected.norm(), index


def run_backend(backend, levels, value, locations, weights):
    return deformable_attention(value, levels.shapes, levels.starts, locations, weights, backend)


def test_cpu_backend_rejects_levels_that_do_not_match_the_token_count():
    value, levels, anchors, projection = make_inputs(CASES[0])
    with pytest.raises(ValueError, match="do not match the 44 tokens"):
        attend_around_anchors(value[:, 1:], levels, anchors, projection, "cpu")


def test_reference_backend_equals_the_definition():
    value, levels, anchors, projection = make_inputs(CASES[0], torch.float64)
    locations, weights = compute_locations_and_weights(anchors, projection, levels, 3)
    expected = torch.zeros(2, 9, 3, 5, dtype=torch.float64)
    for sample in np.ndindex(*weights.shape):
        image, query, head, level, _ = sample
        height, width = levels.sizes[level]
        x, y = (locations[sample] * torch.tensor([width, height]) - 0.5).tolist()
        for row, column in itertools.product(range(height), range(width)):
            if bilinear_weight := max(0, 1 - abs(y - row)) * max(0, 1 - abs(x - column)):
                pixel = value[image, levels.starts[level] + row * width + column, head]
                expected[image, query, head] += weights[sample] * bilinear_weight * pixel
    assert_close(run_backend("reference", levels, value, locations, weights), expected.flatten(2))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("cpu", "cpu"),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
        pytest.param("mmcv", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_backends_equal_the_float64_reference(backend, device, dtype):
    if reason := backends.find_unsupported_reason(backend, device):
        pytest.skip(reason)
    if backend == "triton" and dtype == torch.float64:
        pytest.skip("no float64")
    min_tolerance = 1e-6 if backend == "mmcv" else 0  # mmcv floors the coordinates in fp32.
    for case in CASES + LARGE_CASES if device == "cuda" else CASES:
        value, levels, anchors, projection = make_inputs(case, dtype, device)
        samples = compute_locations_and_weights(anchors, projection, levels, case.num_heads)
        inputs = (value, *samples)
        expected = compute_output_and_gradients(
            partial(run_backend, "reference", levels), *(tensor.double() for tensor in inputs)
        )
        actual = compute_output_and_gradients(partial(run_backend, backend, levels), *inputs)
        assert actual[0].dtype == dtype
        assert_results_close(actual, expected, max(TOLERANCES[dtype], min_tolerance))


def check_triton_kernels(is_anchored, dtype, device):
    def run_kernels(levels, anchors, value, projection):
        layout = (levels.shapes, levels.starts)
        if is_anchored:
            return AnchoredAttentionFunction.apply(value, *layout, projection, anchors)
        samples = compute_locations_and_weights(anchors, projection, levels, value.shape[2])
        return DeformableAttentionFunction.apply(value, *layout, *samples, "triton")

    def run_reference(levels, anchors, value, projection):
        return attend_around_anchors(value, levels, anchors.double(), projection, "reference")

    for case in CASES[:3] + LARGE_CASES[:1] if device == "cuda" else INTERPRETER_CASES:
        value, levels, anchors, projection = make_inputs(case, dtype, device)
        expected = compute_output_and_gradients(
            partial(run_reference, levels, anchors), value.double(), projection.double()
        )
        actual = compute_output_and_gradients(
            partial(run_kernels, levels, anchors), value, projection
        )
        assert_results_close(actual, expected, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_anchored", [False, True])
def test_triton_kernels_equal_the_reference(is_anchored, dtype):
    check_triton_kernels(is_anchored, dtype, "cuda")


@pytest.mark.slow
def test_interpreted_triton_kernels_equal_the_reference():
    if backends.find_unsupported_reason("triton", "cuda") is None:
        pytest.skip("only needed without a GPU")
    script = f"""
import torch
from {__name__} import check_triton_kernels
torch.manual_seed(0)
for is_anchored in (False, True):
    check_triton_kernels(is_anchored, torch.float32, "cpu")
"""
    run_process(sys.executable, "-c", script, TRITON_INTERPRET="1")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_distant_and_non_finite_locations_read_nothing_out_of_bounds(device):
    """Both images sample their one pixel, then far from it. Only the first has non-finite points."""
    coordinates = torch.tensor([[0.5, 1e30, -1e30, 1.51, -0.51, 2.0, -2.0]] * 2, device=device)
    coordinates[0, -2:] = torch.tensor([math.inf, math.nan])
    locations = coordinates.view(2, -1, 1, 1, 1, 1).expand(-1, -1, 1, 1, 1, 2)
    weights = torch.ones_like(locations[..., 0])
    value = torch.arange(1.0, 9.0, device=device).view(2, 1, 1, 4).requires_grad_()
    levels = FeatureLevels.from_sizes([(1, 1)], device)
    output = run_backend("auto", levels, value, locations, weights)
    (gradient,) = torch.autograd.grad(output, value, torch.ones_like(output))

    assert_close(output[:, 0], value[:, 0, 0])
    assert not output[0, 1:-2].any()
    assert not output[1, 1:].any()
    assert_close(gradient[1], torch.ones_like(gradient[1]))
    # A non-finite point may give NaN, but no pixel's value.
    assert not output[0, -2:].nan_to_num().any()
    assert_close(gradient[0].nan_to_num(1), torch.ones_like(gradient[0]))


def test_zero_queries_give_an_empty_output():
    value = torch.ones(1, 4, 2, 3)
    levels = FeatureLevels.from_sizes([(2, 2)], "cpu")
    locations = torch.zeros(1, 0, 2, 1, 4, 2)
    output = deformable_attention(value, levels.shapes, levels.starts, locations, locations[..., 0])
    assert output.shape == (1, 0, 6)


def test_errors_name_invalid_shapes_and_backends():
    value, levels, anchors, projection = make_inputs(CASES[0])
    samples = compute_locations_and_weights(anchors, projection, levels, 3)
    with pytest.raises(ValueError, match=r"level_start_index=.* do not match the 44 tokens"):
        run_backend("auto", levels, value[:, 1:], *samples)
    with pytest.raises(ValueError, match=r"value \(N, S, M, D\)"):
        run_backend("auto", levels, value[:, :, 1:], *samples)
    with pytest.raises(RuntimeError, match="attention backend='mmcv' cannot run on cpu"):
        run_backend("mmcv", levels, value, *samples)
    with pytest.raises(ValueError, match="Unknown backend='fast'"):
        run_backend("fast", levels, value, *samples)


def test_auto_chooses_the_fastest_supported_backend(monkeypatch):
    assert backends.choose_backend("auto", "cpu") == "cpu"
    assert backends.choose_backend("auto", "mps") == "reference"
    reasons = {}
    monkeypatch.setattr(backends, "find_unsupported_reason", lambda name, _: reasons.get(name))
    for unsupported, expected in (("cpu", "triton"), ("triton", "mmcv"), ("mmcv", "reference")):
        reasons[unsupported] = "it is disabled"
        assert backends.choose_backend("auto", "cuda") == expected


@pytest.mark.gpu
def test_deterministic_mode_error_names_the_operator():
    value, levels, anchors, projection = make_inputs(CASES[0], device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deformable_attention"):
            compute_output_and_gradients(
                lambda value: attend_around_anchors(value, levels, anchors, projection, "auto"),
                value,
            )
    finally:
        torch.use_deterministic_algorithms(False)
