"""The estimate runs on a CPU. The mock GPU's tests compare it with the memory that is reserved."""

import pytest
import torch

from detr_plugins.acceleration.memory_estimate import (
    MemoryEstimate,
    estimate_training_memory,
    find_batch_size,
)

from ..support.models import build_tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dfine_s", "rtdetr_v2_r18", "dino_r50"])
def test_memory_per_image_scales_with_the_image_area(name):
    model = build_tiny_model(name)
    small = estimate_training_memory(model, (512, 512), torch.bfloat16)
    large = estimate_training_memory(model, (1024, 1024), torch.bfloat16)
    assert small.fixed_bytes == large.fixed_bytes
    assert 3 < large.bytes_per_image / small.bytes_per_image <= 4


def test_batch_size_is_halved_until_it_fits():
    estimate = MemoryEstimate(fixed_bytes=10, bytes_per_image=5)
    batch_sizes = [find_batch_size(8, estimate, memory_bytes) for memory_bytes in (50, 49, 29, 1)]
    assert batch_sizes == [8, 4, 2, 1]
