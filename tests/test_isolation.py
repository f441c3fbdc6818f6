"""Process state that one test changes must not leak into the next, in either order."""

import multiprocessing
import os

import cv2
import numpy as np
import pytest
import torch
from mmengine import MMLogger


@pytest.mark.parametrize("repetition", range(2))
def test_process_state_is_restored_between_tests(repetition):
    assert "LEAKED_VARIABLE" not in os.environ
    assert torch.get_default_dtype() == torch.float32
    assert not torch.backends.cudnn.benchmark
    assert not MMLogger.check_instance_created("leaked")
    assert multiprocessing.get_start_method(allow_none=True) != "spawn"
    assert cv2.getNumThreads() != 97
    assert np.random.random() == np.random.RandomState(0).random()

    os.environ["LEAKED_VARIABLE"] = "1"
    torch.set_default_dtype(torch.float64)
    torch.backends.cudnn.benchmark = True
    MMLogger.get_instance("leaked")
    multiprocessing.set_start_method("spawn", force=True)
    cv2.setNumThreads(97)
