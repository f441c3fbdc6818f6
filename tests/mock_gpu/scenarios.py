"""Functions that `run_on_mock_gpu` calls on the mock GPU. Each result is printed as a line of JSON."""

import gc
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from torch._inductor.async_compile import AsyncCompile

from detr_plugins import Predictor
from detr_plugins.acceleration import tuning_hook
from detr_plugins.acceleration.execution_plan import LONG_RUN_GRID, make_training_plan
from detr_plugins.acceleration.memory_estimate import CONTEXT_BYTES, estimate_training_memory
from detr_plugins.acceleration.self_check import process
from detr_plugins.acceleration.step_inputs import upload_step_inputs
from detr_plugins.acceleration.synthetic_batches import make_synthetic_batch
from detr_plugins.acceleration.tuned_prediction import CAPTURE_CALL_COUNT, TunedPrediction
from detr_plugins.acceleration.tuned_step import TunedStep
from detr_plugins.compat.logs import suppress_logging
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.jobs.budgets import GPU_BUDGET
from detr_plugins.jobs.model_probes import fit_batch_size_to_gpu
from detr_plugins.matching.assigner import BatchedHungarianAssigner
from tests.mock_gpu.prediction import build_predictor, pass_self_check
from tests.mock_gpu.runtime import get_count, replace_cudnn
from tests.support.mock_gpu import RESULT_PREFIX
from tests.support.models import build_model
from tests.support.runs import build_runner, make_run_config
from tools.shapes import write_shapes_dataset

GIB = 2**30
TRANSFER_COUNTERS = ("graph_launches", "synchronizations", "device_to_host_bytes")


def make_uniform_batch(batch_size, size):
    single_batch = make_synthetic_batch([size], [7], num_classes=80, with_masks=True)
    return {key: values * batch_size for key, values in single_batch.items()}


def build_tuned_step(config, step_count):
    config.model = strip_weight_initialization(config.model)
    model = build_model(config).cuda().train()
    plan = make_training_plan(model, step_count=step_count)
    with suppress_logging():
        wrapper = build_optim_wrapper(model, config.optim_wrapper)
    wrapper.dtype = plan.dtype
    return model, plan, TunedStep(model, plan, wrapper)


def measure_recipe(name, batch_size, height, width):
    """Train a full-size model, validate it, and then train at its largest size."""
    model, plan, step = build_tuned_step(load_config(name), step_count=1)
    for _ in range(2):
        step(make_uniform_batch(batch_size, (256, 320)))
    predict = TunedPrediction(model, plan)
    with torch.no_grad():
        for _ in range(CAPTURE_CALL_COUNT):
            images = torch.zeros(1, 3, height, width, dtype=torch.uint8, device="cuda")
            predict._run_network(images, None)
    model.train()
    step(make_uniform_batch(batch_size, (height, width)))
    before = {counter: get_count(counter) for counter in ("synchronizations", "graph_launches")}
    step(make_uniform_batch(batch_size, (height, width)))
    counts = {counter: get_count(counter) - count for counter, count in before.items()}
    estimate = estimate_training_memory(model.cpu(), (height, width), plan.dtype)
    estimated_bytes = estimate.fixed_bytes - CONTEXT_BYTES + batch_size * estimate.bytes_per_image
    return {
        "precision": plan.precision,
        "graphs": [len(step.runner), len(predict.runner)],
        **counts,
        "GiB": torch.cuda.max_memory_reserved() / GIB,
        "estimated GiB": estimated_bytes / GIB,
    }


def count_prediction_transfers():
    """Count the transfers of replayed calls. The process then exits during a self-check that hangs."""
    predictor = build_predictor("rf_detr_nano")
    with tempfile.TemporaryDirectory() as directory, pass_self_check(Path(directory)):
        predictor.wait_for_self_check()
    array = np.zeros((480, 640, 3), np.uint8)
    tensor = torch.zeros(3, 480, 640, dtype=torch.uint8, device="cuda")
    for _ in range(CAPTURE_CALL_COUNT):
        predictor(array)
    counts = {}
    for name, image in (("array", array), ("tensor", tensor), ("floats", tensor.half())):
        before = list(map(get_count, TRANSFER_COUNTERS))
        predictor(image)
        counts[name] = np.subtract(list(map(get_count, TRANSFER_COUNTERS)), before).tolist()

    process.COMMAND[1:] = ["-S", "-c", "import time; time.sleep(3600)"]
    unchecked_predictor = Predictor(predictor.detector, precision="fp16")
    while not process._running_processes:
        unchecked_predictor(array)
        time.sleep(0.5)
    (check_process,) = process._running_processes
    return {**counts, "check_pid": check_process.pid}


def count_assigner_synchronizations():
    """Count the synchronizations in `assign`, beyond those of MMDetection's own costs."""
    assigner = BatchedHungarianAssigner({"type": "ClassificationCost"}, backend="triton")
    predictions = InstanceData(scores=torch.rand(300, 80, device="cuda"))
    targets = InstanceData(labels=torch.zeros(7, dtype=torch.long, device="cuda"))
    before = get_count("synchronizations")
    assigner.assign(predictions, targets)
    return {"synchronizations": get_count("synchronizations") - before}


def capture_after_validation():
    _, _, step = build_tuned_step(load_config("deformable_detr_r50"), step_count=1)
    for _ in range(2):
        step(make_uniform_batch(2, (608, 900)))
    torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")  # Freed at once, but cached.
    step(make_uniform_batch(2, (800, 1333)))
    return {"graphs": len(step.runner)}


def train_at_chosen_batch_size(name, *size):
    """Run out of memory, unless the batch size that fine-tuning chooses fits."""
    config = load_config(name)
    batch_size = fit_batch_size_to_gpu(config, GPU_BUDGET.batch_size, size, torch.device("cuda"))
    _, _, step = build_tuned_step(config, step_count=1)
    for _ in range(2):
        step(make_uniform_batch(batch_size, size))
    return {"batch_size": batch_size}


def run_training_job(name, overrides):
    """Train with a worker and pinned memory. The self-check needs values, so it is left out."""
    pinned = []
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(tuning_hook, "select_verified_plan", lambda plan, *_, **__: plan),
    ):
        data_root = write_shapes_dataset(Path(directory, "data"), 8, 4, [(64, 96)])
        options = {"train_dataloader.num_workers": 1, "train_dataloader.batch_size": 2}
        runner = build_runner(
            make_run_config(name, data_root, Path(directory, "run"), 2, **options, **overrides)
        )
        hook = Hook()
        hook.before_train_iter = lambda _, batch_idx, data_batch: pinned.extend(
            image.is_pinned() for image in data_batch["inputs"]
        )
        runner.register_hook(hook)
        runner.train()
    return {"pinned": pinned}


def list_recipe_sizes(name):
    """Return the size that is compiled, and every padded size of the recipe."""
    if name.startswith("rf_detr"):
        return (384, 384), [(edge, edge) for edge in range(224, 545, 32)]
    if name.startswith("dfine"):
        return (640, 640), [(edge, edge) for edge in range(480, 801, 32)]
    landscape_sizes = [
        (height, width)
        for height in range(320, 833, LONG_RUN_GRID)
        for width in range(max(height, 512), 1345, LONG_RUN_GRID)
    ]
    return (544, 725), {*landscape_sizes, *(size[::-1] for size in landscape_sizes)}


def find_uncompiled_sizes(name):
    """Compile for one size and slot count, as a run does. All others must fit that code."""
    # Guards come from tracing and scheduling. Only building the kernels is left out.
    AsyncCompile.triton = lambda *_, **__: SimpleNamespace(run=lambda *_, **__: None)
    torch._inductor.config.force_disable_caches = True
    config = load_config(name)
    transformer = config.model.transformer
    transformer.update(
        encoder_layers=min(transformer.get("encoder_layers", 1), 1), decoder_layers=2
    )
    if config.model.backbone.type == "ResNet":  # It is not compiled.
        config.model.backbone.depth = 18
        config.model.neck.in_channels = [
            channels // 4 for channels in config.model.neck.in_channels
        ]
    model, plan, step = build_tuned_step(config, step_count=10**6)
    assert plan.compiled
    first_size, shapes = list_recipe_sizes(name)
    step(make_uniform_batch(2, first_size))

    def run_forward(shape, target_count):
        batch = make_synthetic_batch([(64, 64)] * 2, [target_count] * 2)
        inputs = upload_step_inputs(batch, [1.0], model, step.buckets, step.runner)
        pixels = step.runner.get_buffer("images", (2, 3, *shape), torch.uint8)
        with torch.compiler.set_stance("eager_on_recompile"):  # As during a capture.
            step._compute_losses(inputs._replace(images=pixels))

    cases = [(shape, 7) for shape in shapes]
    cases += [(min(shapes), count) for count in (30, 60, 90, 150)]
    for shape, target_count in cases:
        step.compiler.run_with_fallback(
            partial(run_forward, shape, target_count), (*shape, target_count)
        )
    return {"missed": step.compiler.missed_shapes, "compiled": step.compiler.enabled}


if __name__ == "__main__":
    replace_cudnn()
    init_default_scope("mmdet")
    gc.freeze()
    for function_name, *arguments in json.loads(sys.argv[1]):
        result = globals()[function_name](*arguments)
        result["illegal_calls"] = get_count("illegal_calls")
        print(RESULT_PREFIX + json.dumps(result), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    gc.unfreeze()
