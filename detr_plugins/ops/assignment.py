"""Minimum-cost assignment of targets to queries, as an operator with a Triton and a SciPy backend."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from ..errors import InputError, summarize_error
from .backends import find_unsupported_reason, load_backend

ASSIGNMENT_BACKENDS = ("triton", "scipy")
# Replaces NaN and infinity, so that every target gets a query. That step's loss is then non-finite.
MAX_COST = 1e9
# Target counts and query counts for `find_assignment_error`: an empty image, more targets than queries,
# and enough queries for several warps and several blocks.
PARITY_PROBLEMS = (((14, 0), 300), ((12, 5), 8), ((100, 31), 900), ((20, 3), 5000))


def _solve_with_backend(costs: Tensor, target_counts: Tensor, backend: str) -> Tensor:
    return load_backend(f"{backend}_assignment").solve_assignment(costs, target_counts)


_library = torch.library.Library("detr_plugins", "FRAGMENT")
_library.define("solve_assignment(Tensor costs, Tensor target_counts, str backend) -> Tensor")
_library.impl("solve_assignment", _solve_with_backend, "CompositeExplicitAutograd")


def solve_assignment(costs: Tensor, target_counts: Tensor, backend: str = "auto") -> Tensor:
    """Return each target's query, as (layers, batch, slots) indices on the device of `costs`.

    An empty slot gets -1, as does an unmatched target if there are more targets than queries.

    Args:
        costs: (layers, batch, slots, queries), in fp32 or fp64.
        target_counts: (batch,) numbers of filled slots, on the same device.
        backend: 'triton', which never synchronizes with the host, 'scipy' or 'auto'.
    """
    if backend == "auto":
        backend = _choose_verified_backend(costs.device)
    backend = choose_assignment_backend(backend, costs.device.type)
    return torch.ops.detr_plugins.solve_assignment(costs.detach(), target_counts, backend)


def choose_assignment_backend(backend: str, device_type: str) -> str:
    """Resolve 'auto' to the fastest backend that can run, or check a requested one."""
    reason = find_unsupported_reason("triton", device_type)
    if backend == "triton" and reason:
        raise InputError(f"The assigner's backend='triton' cannot run on {device_type}: {reason}.")
    if backend == "auto":
        return "scipy" if reason else "triton"
    return backend


def _sum_matched_costs(costs: Tensor, matches: Tensor) -> Tensor:
    matched_costs = costs.double().gather(3, matches.clamp(min=0)[..., None])[..., 0]
    return (matched_costs * (matches >= 0)).sum(2)


def find_assignment_error(
    solve: Callable[[Tensor, Tensor], Tensor],
    device: torch.device,
    problems: tuple[tuple[tuple[int, ...], int], ...] = PARITY_PROBLEMS,
) -> str | None:
    """Compare `solve(costs, target_counts)` with SciPy. Return the first difference, or None."""
    generator = torch.Generator().manual_seed(0)
    for counts, query_count in problems * 2:  # A captured `solve` is replayed on new costs.
        shape = (3, len(counts), max(counts), query_count)
        # All targets prefer the same queries, which makes the augmenting paths long.
        query_costs = torch.rand(query_count, generator=generator) * query_count / max(counts)
        costs = torch.rand(shape, generator=generator) + query_costs
        target_counts = torch.tensor(counts)
        expected = solve_assignment(costs, target_counts, "scipy")
        actual = solve(costs.to(device), target_counts.to(device)).cpu()
        sorted_queries = actual.sort().values
        is_repeated = (sorted_queries.diff() == 0) & (sorted_queries[..., 1:] >= 0)
        is_valid = (actual >= 0).sum(2).equal((expected >= 0).sum(2)) and not is_repeated.any()
        is_valid = is_valid and bool(actual.max() < query_count)
        if not is_valid or not torch.allclose(
            _sum_matched_costs(costs, actual), _sum_matched_costs(costs, expected), rtol=1e-9
        ):
            return f"the matches of {max(counts)} targets to {query_count} queries are not optimal"
    return None


@cache
def _choose_verified_backend(device: torch.device) -> str:
    """Check the kernel once in this process, for callers that no self-check has covered."""
    backend = choose_assignment_backend("auto", device.type)
    if backend == "scipy":
        return backend
    try:
        error = find_assignment_error(partial(solve_assignment, backend=backend), device)
    except Exception as exception:  # Triton's compiler and launcher raise many types.
        error = summarize_error(exception)
    if error:
        warnings.warn(f"The assignment kernel failed ({error}). Using SciPy.", stacklevel=3)
    return "scipy" if error else backend
