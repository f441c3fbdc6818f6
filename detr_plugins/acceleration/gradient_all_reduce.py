"""Summing gradient buckets over accumulation steps, and averaging tensors over ranks."""

import torch
from mmengine.dist import get_world_size
from torch import Tensor


class GradientAccumulator:
    """Adds earlier steps' gradients to `buckets`, which each backward pass overwrites."""

    def __init__(self, buckets: list[Tensor]) -> None:
        self.buckets = buckets
        self.sums = [torch.zeros_like(bucket) for bucket in buckets]

    def accumulate(self, index: int, is_update_step: Tensor) -> None:
        """Complete one bucket. The flag is on the device, so that one graph serves every step."""
        self.buckets[index] += self.sums[index]
        self.sums[index].copy_(self.buckets[index]).masked_fill_(is_update_step, 0)


class AsyncAllReduce:
    """Averages tensors over the ranks in place, while the device goes on computing."""

    def __init__(self) -> None:
        self._pending: list[torch.distributed.Work] = []

    def start(self, tensor: Tensor) -> None:
        if len(tensor):
            work = torch.distributed.all_reduce(tensor.div_(get_world_size()), async_op=True)
            self._pending.append(work)

    def wait(self) -> None:
        """On a GPU, this blocks the stream, and not the host."""
        while self._pending:
            self._pending.pop().wait()
