"""Parity checks of each tuned component against its reference. They raise `MismatchError`."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import cv2
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ...backbones.hgnet import ScalarAffine
from ...detectors.detector import SetPredictionDetector
from ...detectors.outputs import NetworkOutput
from ...layers.basic import Dropout
from ...layers.conv_blocks import ConvNorm
from ...ops.assignment import find_assignment_error, solve_assignment
from ...ops.attention import FeatureLevels, attend_around_anchors
from ...ops.precision import autocast
from ...ops.resize import MAX_DEVICE_REDUCTION, resize_on_device
from ..attention_backends import AttentionShape, use_attention_backend
from ..compiler import Compiler
from ..cuda_graphs import CudaGraphRunner
from ..execution_plan import ExecutionPlan
from ..optimizer import MIN_LOSS_SCALE, GuardedOptimWrapper
from ..preprocessing import normalize_images, round_up_size
from ..rewrites.fused_norms import fuse_norms
from ..step_state import MovingAverage
from ..synthetic_batches import make_synthetic_batch
from ..tuned_prediction import CAPTURE_CALL_COUNT, SCORE_COLUMN, TunedPrediction
from ..tuned_step import TunedStep
from .comparison import (
    FixedMatching,
    MismatchError,
    NamedTensors,
    compare_tensors,
    compute_grouped_gradients,
    group_gradients,
    list_trained_parameters,
    omit_discontinuous_gradients,
)

# Two sizes are captured, and the first is then replayed with new pixels and targets.
IMAGE_SIZES = [(224, 288), (288, 192), (224, 288)]
BOX_COUNTS = [(3, 2), (2, 4), (5, 1)]
LEARNING_RATE = 1e-5
MAX_NORM = 0.1
AVERAGE_WEIGHT = 0.75
INITIAL_LOSS_SCALE = 16.0  # An untrained model would overflow at the default scale.


def _make_batch(index: int, num_classes: int = 1) -> dict:
    height, width = IMAGE_SIZES[index]
    sizes = [(height, width), (height - 20 - index, width - 45)]
    batch = make_synthetic_batch(sizes, BOX_COUNTS[index], index, num_classes, with_masks=True)
    # Each batch is darker than the last, because all noise gives similar features.
    batch["inputs"] = [image // (1 + 2 * index) for image in batch["inputs"]]
    return batch


def check_attention(shape: AttentionShape, plan: ExecutionPlan, device: torch.device) -> None:
    """Check an encoder's call, around every pixel, and a decoder's call, around a few boxes."""
    sizes = [(23 // 2**level + 1, 30 // 2**level + 1) for level in range(shape.num_levels)]
    levels = FeatureLevels.from_sizes(sizes, device)
    token_count = sum(height * width for height, width in sizes)
    sample_count = shape.num_heads * shape.num_levels * shape.num_points
    tested_backend = plan.attention_backend if shape.backend == "auto" else shape.backend
    variants = ((tested_backend or "auto", plan.dtype), ("reference", torch.float32))
    names = ("the output", "the values' gradient", "the offsets' gradient")
    for query_count, anchor_dim in ((token_count, 2), (50, 4)):
        value = torch.randn(2, token_count, shape.num_heads, shape.head_dim, device=device)
        anchors = torch.rand(2, query_count, shape.num_levels, anchor_dim, device=device)
        projection = torch.randn(2, query_count, 3 * sample_count, device=device)
        grad = torch.randn(2, query_count, shape.num_heads * shape.head_dim, device=device)
        rounded_inputs = (value.to(plan.dtype), projection.to(plan.dtype))
        results = []
        for backend, dtype in variants:
            inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in rounded_inputs]
            output = attend_around_anchors(inputs[0], levels, anchors, inputs[1], backend)
            gradients = torch.autograd.grad(output, inputs, grad.to(dtype))
            results.append(dict(zip(names, (output, *gradients), strict=True)))
        actual, expected = results
        compare_tensors(actual, expected)


def check_assignment(plan: ExecutionPlan, device: torch.device) -> None:
    runner = CudaGraphRunner(device, plan.step_graphs)

    def solve_in_graph(costs: Tensor, target_counts: Tensor) -> Tensor:
        inputs = (
            runner.copy_to_buffer("costs", costs),
            runner.copy_to_buffer("counts", target_counts),
        )
        return runner.run(costs.shape, partial(solve_assignment, *inputs, plan.assignment_backend))

    if error := find_assignment_error(solve_in_graph, device):
        raise MismatchError(error)


def check_norms(plan: ExecutionPlan, device: torch.device) -> None:
    """Check each activation, on a map of few tiles and on one of more tiles than programs."""
    for activation, channel_count, size in (("relu", 24, 5), ("silu", 320, 70), (None, 64, 9)):
        block = ConvNorm(channel_count, channel_count, activation=activation).to(device)
        block.conv = cast(Any, nn.Identity())
        if activation == "relu":
            block.lab = ScalarAffine().to(device)
        for parameter in block.parameters():
            parameter.detach().uniform_(0.5, 1.5)
        reference = nn.Sequential(*deepcopy(block).children())
        fuse_norms(block)
        x, grad = (torch.randn(2, 2, channel_count, size, size, device=device) + 1).to(plan.dtype)
        results = []
        for module, dtype in ((block, plan.dtype), (reference, torch.float32)):
            leaf = x.to(dtype, memory_format=torch.channels_last).requires_grad_()
            output = module(leaf)
            gradients = torch.autograd.grad(output, [leaf, *module.parameters()], grad.to(dtype))
            tensors = (output, *gradients, *(buffer.float() for buffer in module.buffers()))
            results.append(
                {f"BatchNorm's result {index}": tensor for index, tensor in enumerate(tensors)}
            )
        actual, expected = results
        compare_tensors(actual, expected, tolerance=0.01)


def check_resize(device: torch.device) -> None:
    """Check an upload and both filters, in upscaling, downscaling and the largest reduction."""
    runner = CudaGraphRunner(device, enabled=False)
    shape = (9 * MAX_DEVICE_REDUCTION, 13 * MAX_DEVICE_REDUCTION, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    (uploaded,) = runner.upload([torch.from_numpy(pixels)])
    for height, width in ((400, 555), (96, 96), (333, 150), (9, 13)):
        image = PIL.Image.fromarray(pixels).resize((width, height), PIL.Image.Resampling.BILINEAR)
        references = {True: np.asarray(image), False: cv2.resize(pixels, (width, height))}
        for antialias, expected in references.items():
            actual = resize_on_device(uploaded, (height, width), antialias).permute(1, 2, 0)
            error = abs(actual.numpy(force=True).astype(int) - expected).max()
            if error > 1:
                raise MismatchError(f"a resize to {width}×{height} is off by {error} levels")


class _CompilableDropout(nn.Module):
    compiled_methods = ("forward",)

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.dropout = Dropout(probability)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(x)


def check_dropout(plan: ExecutionPlan, device: torch.device, probability: float = 0.25) -> None:
    """Check that each pass draws a new mask, and that its backward pass uses the same one.

    The other checks disable dropout.
    """
    layer = _CompilableDropout(probability)
    runner = CudaGraphRunner(device, plan.step_graphs)
    compiler = Compiler(layer, plan.compiled)
    ones = torch.ones(2, 300, 64, device=device)

    def run_forward_and_backward() -> Tensor:
        x = ones.to(plan.dtype).detach().requires_grad_()
        output = layer(x)
        (gradient,) = torch.autograd.grad(output.sum(), x)
        return runner.copy_to_buffer("results", torch.stack([output.detach(), gradient]))

    run_in_graph = partial(runner.run, "dropout", run_forward_and_backward)
    dropped_masks = []
    for _ in range(2):
        results = compiler.run_with_fallback(run_in_graph, ones.shape)
        output, gradient = results.to(torch.float32, copy=True)
        _compare_tensor("dropout's gradient", gradient, output, tolerance=0.01)
        _compare_tensor("dropout's mean", output.mean(), ones.mean(), tolerance=0.02)
        dropped_masks.append(output == 0)
    dropped_twice_fraction = (dropped_masks[0] & dropped_masks[1]).float().mean()
    if abs(dropped_twice_fraction - probability**2) > 0.01:
        raise MismatchError(f"dropout does not draw independent masks with p={probability}")


def _compare_tensor(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    compare_tensors({name: actual}, {name: expected}, tolerance=tolerance)


def compile_for_shape(
    detector: SetPredictionDetector, plan: ExecutionPlan, batch_shape: tuple[int, int, int]
) -> None:
    """Compile at the run's size, before the check's small batches do.

    Inductor tunes its kernels for the first size that it sees, and the run takes them from its cache.
    """
    batch_size, height, width = batch_shape
    batch = make_synthetic_batch(
        [(height, width)] * batch_size, [7] * batch_size, with_masks=detector.has_instance_masks
    )
    optimizer = torch.optim.AdamW(list_trained_parameters(detector), fused=True)
    TunedStep(detector, plan, GuardedOptimWrapper(optimizer=optimizer)).launch(batch)


def check_step(detector: SetPredictionDetector, plan: ExecutionPlan) -> None:
    check = _StepCheck(detector, replace(plan, grid=1))
    for index in range(len(IMAGE_SIZES)):
        batch = _make_batch(index, detector.bbox_head.num_classes)
        check.compare_gradients(batch, learning_rate=LEARNING_RATE * (1 + 2 * index))
        check.compare_update()
    check.check_skipping(batch)


class _StepCheck:
    """The tuned step, beside an eager copy of the detector with PyTorch's unfused AdamW."""

    def __init__(self, detector: SetPredictionDetector, plan: ExecutionPlan) -> None:
        self.dtype = plan.dtype
        vars(detector.criterion.assigner)["solve"] = FixedMatching()
        self.reference = deepcopy(detector.train())
        self.parameters = list_trained_parameters(detector)
        self.reference_parameters = list_trained_parameters(self.reference)
        self.reference_optimizer = torch.optim.AdamW(self.reference_parameters, foreach=False)
        optimizer = torch.optim.AdamW(self.parameters, fused=True)
        self.wrapper = GuardedOptimWrapper(optimizer=optimizer, clip_grad={"max_norm": MAX_NORM})
        self.wrapper.dtype = plan.dtype
        self.wrapper.initial_loss_scale = INITIAL_LOSS_SCALE
        self.averages = [parameter.detach().clone() for parameter in self.parameters]
        moving_average = MovingAverage(self.averages, self.parameters, lambda: AVERAGE_WEIGHT)
        self.step = TunedStep(detector, plan, self.wrapper, moving_average)

    def _run_tuned_step(self, batch: dict) -> tuple[NamedTensors, list[Tensor], float]:
        """Return the losses, gradients and loss scale. An fp16 overflow halves the scale."""
        while True:
            scale = float(self.wrapper.loss_scale)
            self.previous_average = parameters_to_vector(self.averages)
            names, values = self.step.launch(batch)
            assert self.wrapper.last_gradient_norm is not None
            norm = float(self.wrapper.last_gradient_norm.wait())
            if math.isfinite(norm) or self.dtype != torch.float16 or scale <= MIN_LOSS_SCALE:
                break
        # The fused optimizer has unscaled and clipped the gradients in place.
        clipped_gradients = self.step.compute_model.gradients.values()
        gradients = [gradient * max(norm / MAX_NORM, 1) for gradient in clipped_gradients]
        return dict(zip(names, values.wait(), strict=True)), gradients, scale

    def _run_reference(self, batch: dict, dtype: torch.dtype, scale: float) -> list[NamedTensors]:
        """Return the costs, losses and gradients."""
        model = self.reference
        device = self.step.compute_model.device
        with use_attention_backend(model, "reference"), autocast(device, dtype):
            losses = model(**model.data_preprocessor(batch, True), mode="loss")
        total = torch.stack(list(losses.values())).sum()
        costs = deepcopy(vars(model.criterion.assigner)["solve"].costs)
        return [costs, losses, compute_grouped_gradients(model, total, scale)]

    def compare_gradients(self, batch: dict, learning_rate: float) -> None:
        for optimizer in (self.reference_optimizer, self.wrapper.optimizer):
            optimizer.param_groups[0]["lr"] = learning_rate
        self.previous_weights = parameters_to_vector(self.parameters).detach()
        losses, self.gradients, scale = self._run_tuned_step(batch)
        costs = self.step.compute_model.model.criterion.assigner.solve.costs
        actual = [costs, losses, group_gradients(self.reference, self.gradients)]
        expected = rounded = self._run_reference(batch, torch.float32, 1)
        if self.dtype != torch.float32:
            rounded = self._run_reference(batch, self.dtype, scale)
            expected[-1] = omit_discontinuous_gradients(expected[-1])
        for results in zip(actual, expected, rounded, strict=True):
            compare_tensors(*results)

    @torch.no_grad()
    def compare_update(self) -> None:
        """Give the reference the same gradients, which also keeps the two models equal."""
        for parameter, gradient in zip(self.reference_parameters, self.gradients, strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(self.reference_parameters, MAX_NORM)
        self.reference_optimizer.step()
        weights = parameters_to_vector(self.parameters)
        expected_weights = parameters_to_vector(self.reference_parameters)
        actual = {
            "the update": weights - self.previous_weights,
            "the moving average": parameters_to_vector(self.averages) - self.previous_average,
        }
        expected = {
            "the update": expected_weights - self.previous_weights,
            "the moving average": AVERAGE_WEIGHT * (weights - self.previous_average),
        }
        compare_tensors(actual, expected)

    def check_skipping(self, batch: dict) -> None:
        states = self.wrapper.optimizer.state.values()
        tensors = [*self.parameters, *(tensor for state in states for tensor in state.values())]
        saved_tensors = [tensor.detach().clone() for tensor in tensors]
        # `count_backward` returns the loss's factor, so this makes every gradient NaN.
        with patch.object(self.wrapper, "count_backward", return_value=math.nan):
            self.step.launch(batch)
        if not all(map(torch.equal, tensors, saved_tensors)):
            raise MismatchError("a step with a non-finite gradient was not skipped")


def _name_outputs(output: NetworkOutput) -> NamedTensors:
    return {"the logits": output.logits - output.logits.mean(), "the boxes": output.boxes}


@torch.no_grad()
def check_prediction(detector: SetPredictionDetector, plan: ExecutionPlan) -> None:
    """Compare graph replays with the same code without graphs, and that with the master model."""
    with_graphs = TunedPrediction(detector, plan)
    without_graphs = TunedPrediction(detector, replace(plan, prediction_graphs=False))
    for index in range(len(IMAGE_SIZES)):
        batch = {key: values[:1] for key, values in _make_batch(index).items()}
        for _ in range(CAPTURE_CALL_COUNT):
            scores = with_graphs(batch)[0].pred_instances.scores
        expected_scores = without_graphs(batch)[0].pred_instances.scores
        _compare_tensor("a replay", scores, expected_scores, tolerance=0.01)
    # As in `Predictor`, a replay is launched before the previous one's result is read.
    images_by_launch = [batch["inputs"], [255 - batch["inputs"][0]]]
    readbacks = [with_graphs.launch(images) for images in images_by_launch]
    for images, readback in zip(images_by_launch, readbacks, strict=True):
        scores = readback.wait()[..., SCORE_COLUMN]
        expected_scores = without_graphs.launch(images).wait()[..., SCORE_COLUMN]
        _compare_tensor("an overlapped replay", scores, expected_scores, tolerance=0.01)

    device = with_graphs.compute_model.device
    preprocessor = detector.data_preprocessor
    height, width = IMAGE_SIZES[-1]
    padded_height, padded_width = round_up_size((height, width), preprocessor.pad_size_divisor)
    padding = (0, padded_width - width, 0, padded_height - height)
    images = F.pad(batch["inputs"][0][None], padding).to(device)

    def run_reference(dtype: torch.dtype) -> NamedTensors:
        with use_attention_backend(detector, "reference"), autocast(device, dtype):
            _, output = detector.detect(normalize_images(preprocessor, images, None), None)
        return _name_outputs(output)

    expected = run_reference(torch.float32)
    rounded = run_reference(plan.dtype)
    _, output = without_graphs.detect_objects(images, None)
    compare_tensors(_name_outputs(output), expected, rounded)
