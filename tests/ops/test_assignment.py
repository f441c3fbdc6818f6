"""The assignment operator against SciPy and against exhaustive search."""

import sys
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from detr_plugins.ops import assignment
from detr_plugins.ops.assignment import find_assignment_error, solve_assignment
from detr_plugins.ops.backends import load_backend

from ..support.dependencies import require_library
from ..support.runs import run_process

CPU = torch.device("cpu")


def make_problem(seed, max_slot_count, max_query_count):
    """Return costs, target counts and whether the optimum is unique."""
    generator = np.random.default_rng(seed)
    slot_count = int(generator.integers(1, max_slot_count + 1))
    query_count = int(generator.integers(1, max_query_count + 1))
    costs = generator.normal(size=(1, 3, slot_count, query_count))
    costs += generator.choice([0, 30]) * generator.random(query_count)  # Targets compete.
    if seed % 3 == 1:
        costs = costs.round()
    elif seed % 3 == 2:
        is_non_finite = generator.random(costs.shape) < 0.3
        costs[is_non_finite] = generator.choice([np.nan, np.inf, -np.inf], is_non_finite.sum())
    counts = torch.tensor([slot_count, 0, generator.integers(slot_count + 1)])
    return torch.from_numpy(costs).float(), counts, seed % 3 == 0


def check_against_scipy(solve, device, problem_count, max_slot_count, max_query_count):
    for seed in range(problem_count):
        costs, counts, is_unique = make_problem(seed, max_slot_count, max_query_count)
        matches = solve(costs.to(device), counts.to(device))[0].cpu().numpy()
        for image, count in enumerate(counts.tolist()):
            matrix = np.nan_to_num(costs[0, image, :count].double().numpy(), True, 1e9, 1e9, 1e9)
            expected = linear_sum_assignment(matrix)
            (targets,) = np.nonzero(matches[image] >= 0)
            queries = matches[image, targets]
            assert len(set(queries)) == len(queries) == len(expected[0]), seed
            assert abs(matrix[targets, queries].sum() - matrix[expected].sum()) < 1e-4, seed
            assert not is_unique or np.array_equal((targets, queries), expected), seed


def check_interpreted_kernel():
    from detr_plugins.ops.backends import triton_assignment

    triton_assignment.MAX_QUERY_BLOCK = 32  # The wider problems then take several blocks.
    check_against_scipy(triton_assignment.solve_assignment, CPU, 12, 9, 12)
    check_against_scipy(triton_assignment.solve_assignment, CPU, 6, 7, 80)

    # With an injected fault, the parity check must fail: no dual variable is ever read.
    problems = (((8, 3), 12),)
    assert find_assignment_error(triton_assignment.solve_assignment, CPU, problems) is None
    select = triton_assignment._select_element
    triton_assignment._select_element = lambda values, is_selected: (
        select(values, is_selected) * (0 if values.dtype.is_fp64() else 1)
    )
    assert "not optimal" in find_assignment_error(triton_assignment.solve_assignment, CPU, problems)


@pytest.mark.slow
def test_interpreted_kernel_equals_scipy_and_an_injected_fault_is_detected():
    require_library("triton")
    script = f"from {__name__} import check_interpreted_kernel; check_interpreted_kernel()"
    run_process(sys.executable, "-c", script, TRITON_INTERPRET="1")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("max_slot_count", "max_query_count"), [(12, 12), (400, 900), (30, 20_000)]
)
def test_kernel_equals_scipy(max_slot_count, max_query_count):
    solve = partial(solve_assignment, backend="triton")
    check_against_scipy(solve, "cuda", 12, max_slot_count, max_query_count)


@pytest.mark.parametrize("seed", range(0, 30, 3))
def test_scipy_backend_equals_exhaustive_search(seed):
    costs, counts, _ = make_problem(seed, 4, 5)
    matrix = costs[0, 0].double()
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    rows = range(len(matrix))
    choices = permutations(range(matrix.shape[1]), len(matrix))
    expected = min(matrix[rows, list(columns)].sum() for columns in choices)
    matches = solve_assignment(costs, counts)[0, 0]
    matched_costs = costs[0, 0, matches >= 0].gather(1, matches[matches >= 0, None])
    assert matched_costs.sum().item() == pytest.approx(float(expected), abs=1e-4)


def test_auto_backend_falls_back_to_scipy_if_the_kernel_is_wrong(monkeypatch):
    def load_faulty_backend(name):
        module = type(sys)(name)
        module.solve_assignment = lambda costs, counts: costs.argmin(3)
        return module if name.startswith("triton") else load_backend(name)

    monkeypatch.setattr(assignment, "find_unsupported_reason", lambda backend, device_type: None)
    monkeypatch.setattr(assignment, "load_backend", load_faulty_backend)
    with pytest.warns(UserWarning, match="not optimal"):
        assert assignment._choose_verified_backend.__wrapped__(CPU) == "scipy"
