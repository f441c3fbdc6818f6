"""The process-wide state that runs and commands change, so that no test inherits another's."""

import multiprocessing
import os
import random
import sys
from functools import partial

import cv2
import numpy as np
import torch
from mmengine import DefaultScope, MessageHub, MMLogger
from mmengine.registry import init_default_scope
from mmengine.visualization import Visualizer

from detr_plugins.acceleration.self_check.check_runner import describe_device
from detr_plugins.ops.backends import find_unsupported_reason


def _make_attribute_accessors(owner, name):
    return partial(getattr, owner, name), partial(setattr, owner, name)


# Each setting's getter and setter.
_SETTINGS = [
    (os.getcwd, os.chdir),
    (cv2.getNumThreads, cv2.setNumThreads),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (
        partial(multiprocessing.get_start_method, allow_none=True),
        partial(multiprocessing.set_start_method, force=True),
    ),
    _make_attribute_accessors(torch.backends.cudnn, "allow_tf32"),
    _make_attribute_accessors(torch.backends.cudnn, "benchmark"),
    _make_attribute_accessors(torch.backends.cudnn, "deterministic"),
    _make_attribute_accessors(torch.backends.mkldnn, "enabled"),
    _make_attribute_accessors(sys, "excepthook"),
]
# mmengine reuses an instance of the same name, and a run's name is its config and the current second.
_MANAGERS = DefaultScope, MessageHub, MMLogger, Visualizer
_CACHED_FUNCTIONS = find_unsupported_reason, describe_device  # Tests patch what these read.


class ProcessState:
    """A snapshot of the environment variables and `_SETTINGS`."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._values = [get_value() for get_value, _ in _SETTINGS]

    def restore(self):
        """Restore the snapshot, clear mmengine's instances and the caches, and seed the generators."""
        for name in os.environ.keys() - self._environment.keys() - {"PYTEST_CURRENT_TEST"}:
            del os.environ[name]
        os.environ.update(self._environment)
        for (_, set_value), value in zip(_SETTINGS, self._values, strict=True):
            set_value(value)
        for manager in _MANAGERS:
            manager._instance_dict.clear()
        for function in _CACHED_FUNCTIONS:
            function.cache_clear()
        init_default_scope("mmdet")
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
