"""Marks and parameters for training tests that depend on the device."""

import pytest
import torch

CPU_ONLY = pytest.mark.skipif(torch.cuda.is_available(), reason="GPU sums are not deterministic")
DEVICES = ["any", pytest.param("cuda", marks=pytest.mark.gpu)]
