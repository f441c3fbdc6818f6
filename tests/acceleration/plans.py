"""Execution plans and values of the `device_mode` parameter, for the acceleration tests."""

from dataclasses import replace

import pytest
import torch

from detr_plugins.acceleration.execution_plan import make_training_plan

GRAPH_MODES = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICE_MODES = ["cpu", *GRAPH_MODES]


def make_plan(model, dtype=torch.float32, grid=1, compiled=False):
    return replace(make_training_plan(model, compiled=compiled, grid=grid), dtype=dtype)
