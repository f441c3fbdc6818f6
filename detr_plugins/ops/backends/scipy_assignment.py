"""Linear assignment by SciPy. On a GPU, it synchronizes with the host."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..assignment import MAX_COST


def solve_assignment(costs: Tensor, target_counts: Tensor) -> Tensor:
    counts = target_counts.tolist()
    host_costs = costs[:, :, : max(counts)].cpu().numpy()
    matches = np.full(costs.shape[:3], -1)
    for layer, image in np.ndindex(*costs.shape[:2]):
        matrix = host_costs[layer, image, : counts[image]]
        targets, queries = linear_sum_assignment(np.where(abs(matrix) < MAX_COST, matrix, MAX_COST))
        matches[layer, image, targets] = queries
    return torch.from_numpy(matches).to(costs.device)
