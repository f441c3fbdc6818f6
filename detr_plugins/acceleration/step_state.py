"""State that follows the weights after each step. The tuned step updates it inside its graph."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ..layers.basic import get_running_statistics


class MovingAverage(NamedTuple):
    averages: list[Tensor]
    sources: list[Tensor]
    advance_schedule: Callable[[], float]  # Returns the weight of the sources in this step.

    @torch.no_grad()
    def update(self, weight: Tensor | float) -> None:
        """Interpolate in three passes, because `_foreach_lerp_` takes no scalar on the device."""
        differences = torch._foreach_sub(self.sources, self.averages)
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(self.averages, differences)


@runtime_checkable
class DelegatesAveraging(Protocol):
    """An averaged model of `EMAHook`. While `is_delegated`, the tuned step updates it."""

    moving_average: MovingAverage
    is_delegated: bool


class RunningStatisticsGuard:
    """Undoes a step's change to the BatchNorm running statistics if any became non-finite.

    Between `gather` and `commit`, the caller averages `current` over the ranks.
    """

    def __init__(self, model: nn.Module) -> None:
        self._buffers = [
            buffer for buffer in get_running_statistics(model) if buffer.is_floating_point()
        ]
        self.current = torch.cat(self._buffers) if self._buffers else torch.empty(0)
        self._last_finite = self.current.clone()

    def reset(self) -> None:
        """Accept the statistics as they are now, after something has loaded others."""
        self.gather()
        self._last_finite.copy_(self.current)

    def gather(self) -> None:
        if self._buffers:
            torch.cat(self._buffers, out=self.current)

    def commit(self) -> None:
        if self._buffers:
            is_finite = self.current.isfinite().all()
            self._last_finite.copy_(torch.where(is_finite, self.current, self._last_finite))
            lengths = [len(buffer) for buffer in self._buffers]
            torch._foreach_copy_(self._buffers, self._last_finite.split(lengths))
