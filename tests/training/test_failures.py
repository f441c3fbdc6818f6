"""Errors from inside a run name the setting to change."""

import pytest
import torch

from ..support.runs import build_runner, make_run_config


@pytest.mark.slow
def test_out_of_memory_error_names_the_batch_size_setting(shapes, tmp_path):
    def raise_out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError("Tried to allocate 20 GiB")

    runner = build_runner(make_run_config("detr_r50", shapes, tmp_path))
    runner.model.neck.register_forward_hook(raise_out_of_memory)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"batch size 2\. Lower train_dataloader"):
        runner.train()
