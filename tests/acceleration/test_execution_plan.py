import pytest
import torch

from detr_plugins.acceleration import execution_plan
from detr_plugins.ops.precision import has_native_bf16


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 0), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_auto_precision_follows_the_compute_capability(capability, expected, monkeypatch):
    monkeypatch.setattr(execution_plan, "has_native_bf16", has_native_bf16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert execution_plan.choose_dtype("auto", torch.device("cuda"), tunable=True) == expected
