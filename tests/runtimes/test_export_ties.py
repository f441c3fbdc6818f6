import numpy as np
import torch

from detr_plugins.runtimes.export_ties import TopKReplay


def test_replay_uses_recorded_indices_only_within_tolerance():
    scores = torch.tensor([[0.5, 0.9, 0.5001], [0.4, 0.9, 0.5]])
    with TopKReplay([np.array([[1, 0], [1, 0]])], tolerance=1e-3):
        values, indices = scores.topk(2)
    assert indices.tolist() == [[1, 0], [1, 2]]
    assert values.equal(torch.tensor([[0.9, 0.5], [0.9, 0.5]]))
