"""Linear assignment by shortest augmenting paths, with one Triton program for each problem.

A free query's dual variable is zero, so a path can end only at the cheapest free query of a target
that it visits. The search therefore keeps one value for each target, whatever the number of queries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..assignment import MAX_COST

MAX_QUERY_BLOCK = 4096


@triton.jit
def _load_costs(row_ptr, columns, mask, MAX_COST: tl.constexpr):
    costs = tl.load(row_ptr + columns, mask, other=0.0)
    return tl.where(tl.abs(costs) < MAX_COST, costs, MAX_COST)  # NaN fails the comparison too.


@triton.jit
def _find_cheapest_free_column(
    row_ptr, taken_ptr, query_count, column_count, MAX_COST: tl.constexpr, BLOCK: tl.constexpr
):
    best_costs = tl.full([BLOCK], float("inf"), row_ptr.dtype.element_ty)
    best_columns = tl.zeros([BLOCK], tl.int32)
    for start in range(0, column_count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        costs = _load_costs(row_ptr, columns, columns < query_count, MAX_COST)
        is_free = tl.load(taken_ptr + columns, columns < column_count, other=1) == 0
        is_better = is_free & (costs < best_costs)
        best_costs = tl.where(is_better, costs, best_costs)
        best_columns = tl.where(is_better, columns, best_columns)
    best_cost = tl.min(best_costs)
    best_column = tl.min(tl.where(best_costs == best_cost, best_columns, column_count))
    return best_cost.to(tl.float64), best_column


@triton.jit
def _select_element(values, is_selected):
    return tl.sum(tl.where(is_selected, values, 0))


@triton.jit(do_not_specialize=["batch_size", "slot_count", "query_count"])
def solve_assignment_kernel(
    cost_ptr,
    count_ptr,
    taken_ptr,
    match_ptr,
    batch_size,
    slot_count,
    query_count,
    MAX_COST: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
):
    problem = tl.program_id(0).to(tl.int64)
    target_count = tl.load(count_ptr + problem % batch_size).to(tl.int32)
    cost_ptr += problem * slot_count * query_count
    taken_ptr += problem * tl.maximum(query_count, slot_count)
    # With more targets than queries, dummy columns of cost zero take the surplus.
    column_count = tl.maximum(query_count, target_count)
    rows = tl.arange(0, SLOT_BLOCK)
    # Each row's column, and that column's dual variable.
    matches = tl.full([SLOT_BLOCK], -1, tl.int32)
    duals = tl.zeros([SLOT_BLOCK], tl.float64)

    for target in range(target_count):
        # Dijkstra's search from `target`. A row is reached through its matched column.
        distances = tl.full([SLOT_BLOCK], float("inf"), tl.float64)
        parents = tl.full([SLOT_BLOCK], -1, tl.int32)
        is_open = rows < target
        row = target + tl.zeros([], tl.int32)
        row_distance = tl.zeros([], tl.float64)
        end_distance = tl.full([], float("inf"), tl.float64)
        end_row = tl.zeros([], tl.int32)
        end_column = tl.zeros([], tl.int32)
        while row_distance < end_distance:
            is_open &= rows != row
            row_ptr = cost_ptr + row.to(tl.int64) * query_count
            is_query = (matches >= 0) & (matches < query_count)
            reduced = _load_costs(row_ptr, matches, is_query, MAX_COST).to(tl.float64) - duals
            # A matched pair's reduced cost is zero, which gives the row's own dual variable.
            offset = row_distance - _select_element(reduced, rows == row)
            is_shorter = is_open & (reduced + offset < distances)
            distances = tl.where(is_shorter, reduced + offset, distances)
            parents = tl.where(is_shorter, row, parents)

            free_cost, free_column = _find_cheapest_free_column(
                row_ptr, taken_ptr, query_count, column_count, MAX_COST, QUERY_BLOCK
            )
            is_best_end = free_cost + offset < end_distance
            end_distance = tl.where(is_best_end, free_cost + offset, end_distance)
            end_row = tl.where(is_best_end, row, end_row)
            end_column = tl.where(is_best_end, free_column, end_column)

            open_distances = tl.where(is_open, distances, float("inf"))
            row_distance = tl.min(open_distances)
            row = tl.min(tl.where(open_distances == row_distance, rows, SLOT_BLOCK))

        duals -= tl.where((rows < target) & ~is_open, end_distance - distances, 0.0)
        tl.store(taken_ptr + end_column, 1)
        tl.debug_barrier()  # All warps must see the store in the next search.

        # Walk back along the path. Each row takes the column that its successor releases.
        end_dual = tl.zeros([], tl.float64)
        while end_row >= 0:
            is_row = rows == end_row
            released_column = _select_element(matches, is_row)
            released_dual = _select_element(duals, is_row)
            matches = tl.where(is_row, end_column, matches)
            duals = tl.where(is_row, end_dual, duals)
            end_column = released_column
            end_dual = released_dual
            end_row = _select_element(parents, is_row)

    matches = tl.where(matches < query_count, matches, -1)
    tl.store(match_ptr + problem * slot_count + rows, matches, rows < slot_count)


def choose_launch_options(slot_count: int, query_count: int) -> dict:
    slot_block = max(triton.next_power_of_2(slot_count), 32)
    query_block = min(max(triton.next_power_of_2(query_count), 32), MAX_QUERY_BLOCK)
    return {
        "MAX_COST": MAX_COST,
        "SLOT_BLOCK": slot_block,
        "QUERY_BLOCK": query_block,
        # A single warp reduces without shared memory, which is most of a small problem's time.
        "num_warps": min(max(query_block // 512, slot_block // 256, 1), 8),
    }


def solve_assignment(costs: Tensor, target_counts: Tensor) -> Tensor:
    layer_count, batch_size, slot_count, query_count = costs.shape
    problem_count = layer_count * batch_size
    taken = costs.new_zeros(problem_count, max(query_count, slot_count), dtype=torch.int8)
    matches = costs.new_empty(costs.shape[:3], dtype=torch.long)
    with torch.cuda.device_of(costs):
        solve_assignment_kernel[(problem_count,)](
            costs.contiguous(),
            target_counts.contiguous(),
            taken,
            matches,
            batch_size,
            slot_count,
            query_count,
            **choose_launch_options(slot_count, query_count),
        )
    return matches
