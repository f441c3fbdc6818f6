"""Prediction without rewrites or CUDA graphs."""

from typing import Any, cast

import torch
from mmdet.structures import DetDataSample
from torch import nn

from ..ops.precision import autocast
from .attention_backends import list_auto_backend_modules, override_backend
from .execution_plan import ExecutionPlan
from .fp32_casts import insert_fp32_casts


class PlainPrediction:
    """The model's own `test_step`, in the plan's precision. Its results are on the host."""

    def __init__(self, model: nn.Module, plan: ExecutionPlan) -> None:
        self.model = model
        self.plan = plan
        self._step = cast(Any, type(model)).test_step
        self._auto_backend_modules = list_auto_backend_modules(model)
        if plan.dtype != torch.float32:
            insert_fp32_casts(model)

    @torch.no_grad()
    def __call__(self, data: dict, **options: Any) -> list[DetDataSample]:
        device = next(self.model.parameters()).device
        with (
            override_backend(self._auto_backend_modules, self.plan.attention_backend),
            autocast(device, self.plan.dtype),
        ):
            return [sample.cpu() for sample in self._step(self.model, data, **options)]
