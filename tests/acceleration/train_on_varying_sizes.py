"""Trains on random image sizes, and prints the resident memory in MiB every 50 steps."""

import random

import psutil
from mmengine import init_default_scope
from mmengine.optim import build_optim_wrapper

from detr_plugins.acceleration.execution_plan import ExecutionPlan
from detr_plugins.acceleration.tuned_step import TunedStep
from detr_plugins.compat.allocators import keep_freed_host_memory
from tools.toys import make_tiny_config

from ..support.models import build_model, make_batch

if __name__ == "__main__":
    init_default_scope("mmdet")
    keep_freed_host_memory()
    config = make_tiny_config("detr_r50")
    model = build_model(config)
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    step = TunedStep(model, ExecutionPlan(), wrapper)
    generator = random.Random(0)
    for index in range(301):
        size = (400, 400)
        if index >= 5:
            size = (generator.randint(150, 400), generator.randint(150, 400))
        step(make_batch([size, size], (3, 2), seed=index))
        if index % 50 == 0:
            print(psutil.Process().memory_info().rss >> 20)
