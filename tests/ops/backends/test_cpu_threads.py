import pytest
import torch

from detr_plugins.ops.backends.cpu_threads import run_in_threads


def test_all_calls_run_and_an_exception_propagates_from_any_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    completed = []
    run_in_threads(completed.append, [(index,) for index in range(50)])
    assert sorted(completed) == list(range(50))
    with pytest.raises(ZeroDivisionError):
        run_in_threads(divmod, [(1, 1), (1, 0), (1, 0)])
