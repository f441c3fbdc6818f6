"""Faults that a GPU could have, and the self-check's process on simulated graphs with one of them."""

import os
import signal
import sys
from contextlib import redirect_stdout
from functools import cache
from itertools import count

import pytest
import torch

from detr_plugins.acceleration import step_inputs
from detr_plugins.acceleration.optimizer import GuardedOptimWrapper
from detr_plugins.acceleration.preprocessing import ImageNormalizer, copy_images_to_buffer
from detr_plugins.acceleration.rewrites.compute_model import BACKBONE, ComputeModel
from detr_plugins.acceleration.self_check.__main__ import main
from detr_plugins.acceleration.step_state import MovingAverage
from detr_plugins.ops.backends import cpu, cpu_dropout
from detr_plugins.transformers.layers import DecoderLayer

from .simulated_graphs import TRITON_ASSIGNMENT_MODULE, SimulatedGraph, simulate_cuda_graphs


def freeze_pixels(monkeypatch):
    """Act as if the graph had captured a tensor other than the input buffer."""
    first_batches = {}

    def copy_stale_images(runner, images, size):
        buffer = copy_images_to_buffer(runner, images, size)
        if runner.enabled:
            buffer.copy_(first_batches.setdefault(size, buffer.clone()))
        return buffer

    monkeypatch.setattr(step_inputs, "copy_images_to_buffer", copy_stale_images)


def freeze_learning_rates(monkeypatch):
    get_first_rates = cache(GuardedOptimWrapper.get_learning_rates)
    monkeypatch.setattr(GuardedOptimWrapper, "get_learning_rates", get_first_rates)


def freeze_moving_average(monkeypatch):
    monkeypatch.setattr(MovingAverage, "update", lambda self, weight: None)


def use_greedy_assignment(monkeypatch):
    """Give each target its cheapest free query, which is valid but not optimal."""

    def solve_greedily(costs, target_counts):
        costs = costs.clone()
        matches = torch.full(costs.shape[:3], -1)
        for slot in range(min(costs.shape[2:])):
            queries = costs[:, :, slot].argmin(2)
            matches[:, :, slot] = queries.where(slot < target_counts, -1)
            costs.scatter_(3, queries[..., None, None].expand(*costs.shape[:3], 1), torch.inf)
        return matches

    monkeypatch.setattr(sys.modules[TRITON_ASSIGNMENT_MODULE], "solve_assignment", solve_greedily)


def corrupt_attention_gradient(monkeypatch):
    backward = cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda *arguments: 1.3 * backward(*arguments))


def skip_prediction_replays(monkeypatch):
    replay = SimulatedGraph.replay

    def replay_in_training(graph):
        if torch.is_grad_enabled():
            replay(graph)

    monkeypatch.setattr(SimulatedGraph, "replay", replay_in_training)


def corrupt_step(monkeypatch):
    """Swap the color channels in the tuned step, with graphs or without."""
    forward = ImageNormalizer.forward
    monkeypatch.setattr(ImageNormalizer, "forward", lambda *arguments: forward(*arguments).flip(1))


def corrupt_compiler(monkeypatch):
    """Replace `torch.compile` by a compiler that doubles each decoder layer's output."""

    def call_method(method, module, *arguments):
        output = method(module, *arguments)
        return 2 * output if isinstance(module, DecoderLayer) else output

    monkeypatch.setattr(torch, "compile", lambda function, **_: call_method)


def _transform_dropout_seed(monkeypatch, transform):
    apply_dropout = cpu_dropout.apply_dropout

    def apply_with_other_seed(x, gate, seed, probability):
        return apply_dropout(x, gate, transform(seed), probability)

    monkeypatch.setattr(cpu_dropout, "apply_dropout", apply_with_other_seed)


def freeze_dropout_mask(monkeypatch):
    _transform_dropout_seed(monkeypatch, lambda seed: 0 * seed)


def redraw_backward_dropout_mask(monkeypatch):
    call_indices = count()
    _transform_dropout_seed(monkeypatch, lambda seed: seed + next(call_indices))


def shrink_bf16_backbone_gradient(monkeypatch):
    compute_gradients = ComputeModel.compute_bucket_gradients

    def compute_shrunk_gradients(self, bucket_index, outputs, grad_outputs, *arguments):
        if bucket_index == BACKBONE and self.dtype == torch.bfloat16:
            grad_outputs = [grad / 4 for grad in grad_outputs]
        return compute_gradients(self, bucket_index, outputs, grad_outputs, *arguments)

    monkeypatch.setattr(ComputeModel, "compute_bucket_gradients", compute_shrunk_gradients)


def crash_on_replay(monkeypatch):
    monkeypatch.setattr(SimulatedGraph, "replay", lambda self: os.kill(os.getpid(), signal.SIGKILL))


def run_self_check_with_fault(fault_name, task_path, log_path):
    """Act as the self-check's process, after calling this module's function `fault_name`, if any."""
    monkeypatch = pytest.MonkeyPatch()
    simulate_cuda_graphs(monkeypatch)
    if fault_name is not None:
        globals()[fault_name](monkeypatch)
    with open(log_path, "w") as log_file, redirect_stdout(log_file):
        main(task_path)
