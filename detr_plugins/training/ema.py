"""An exponential moving average (EMA) of a model's weights."""

import math
from functools import partial

from mmdet.registry import MODELS
from mmengine.model import BaseAveragedModel
from torch import Tensor, nn

from ..acceleration.step_state import MovingAverage


@MODELS.register_module()
class WarmAverage(BaseAveragedModel):
    """An EMA for `EMAHook`, with a warm-up of the decay. An update takes a few kernel launches.

    By default, it averages over about a tenth of the steps so far, and at most 1 / `momentum` steps.

    Args:
        model: The model to average, which `EMAHook` passes.
        momentum: The final weight of the model in each update, which is 1 - decay.
        warm_up: A number of steps, for RT-DETR's decay of (1 - momentum) · (1 - exp(-step / warm_up)).
    """

    def __init__(
        self, model: nn.Module, momentum: float = 0.001, warm_up: int | None = None
    ) -> None:
        super().__init__(model, update_buffers=True)
        self.momentum = momentum
        self.warm_up = warm_up
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        has_trainable_norms = any(norm.weight.requires_grad for norm in norms)
        sources = model.state_dict(keep_vars=True).values()
        pairs = [
            (average, source)
            for average, source in zip(self.avg_parameters.values(), sources, strict=True)
            if source.requires_grad or (has_trainable_norms and source.is_floating_point())
        ]
        averages, averaged_sources = map(list, zip(*pairs, strict=True))
        advance_schedule = partial(self._advance_schedule, model)
        self.moving_average = MovingAverage(averages, averaged_sources, advance_schedule)
        self.is_delegated = False

    def avg_func(self, averaged_param: Tensor, source_param: Tensor, steps: int) -> None:
        raise NotImplementedError("All parameters are averaged at once.")

    def _advance_schedule(self, model: nn.Module) -> float:
        """Count a step, and return the weight of the model's tensors in it."""
        step_count = int(self.steps)  # This buffer stays on the host.
        self.steps += 1
        if step_count == 0:
            self.module.load_state_dict(model.state_dict())
            return 1.0
        if self.warm_up is None:
            return max(self.momentum, 9 / (10 + step_count))
        return 1 - (1 - self.momentum) * (1 - math.exp(-(step_count + 1) / self.warm_up))

    def update_parameters(self, model: nn.Module) -> None:
        if not self.is_delegated:
            self.moving_average.update(self.moving_average.advance_schedule())
