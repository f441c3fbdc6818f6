"""The decay schedule of the weights' moving average."""

import pytest
from torch import nn

from detr_plugins.training.ema import WarmAverage


def test_ema_matches_its_formula():
    model = nn.Linear(2, 1, bias=False)
    average = WarmAverage(model, momentum=0.5)
    expected = None
    for step in range(30):
        model.weight.data.fill_(step**2)
        average.update_parameters(model)
        momentum = max(0.5, 9 / (10 + step))
        expected = step**2 if expected is None else (1 - momentum) * expected + momentum * step**2
        assert average.module.weight[0, 0].item() == pytest.approx(expected, rel=1e-5)
