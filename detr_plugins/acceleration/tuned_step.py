"""The tuned training step: one CUDA graph from the pixels to the optimizer and the moving average."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from mmengine.dist import get_world_size
from torch import Tensor, nn

from ..detectors.detector import SetPredictionDetector
from ..layers.basic import get_running_statistics
from .buckets import ShapeBuckets
from .compiler import Compiler
from .cuda_graphs import CudaGraphRunner, Readback
from .execution_plan import ExecutionPlan
from .gradient_all_reduce import AsyncAllReduce, GradientAccumulator
from .optimizer import GuardedOptimWrapper
from .preprocessing import ImageNormalizer
from .rewrites.compute_model import BACKBONE, TRANSFORMER, ComputeModel
from .rewrites.fused_norms import fuse_norms
from .step_inputs import StepInputs, upload_step_inputs
from .step_state import MovingAverage, RunningStatisticsGuard

# Indices in `StepInputs.scalars`. The parameter groups' learning rates follow.
LOSS_FACTOR, IS_UPDATE_STEP, AVERAGE_WEIGHT, FIRST_LEARNING_RATE = range(4)


class _StepOutput(NamedTuple):
    loss_names: list[str]
    losses: Tensor
    gradient_norm: Tensor | None  # None if the optimizer ran outside the graph.


class PendingLosses(NamedTuple):
    names: list[str]
    values: Readback

    def wait(self) -> dict[str, float]:
        return dict(zip(self.names, self.values.wait().tolist(), strict=True))


@contextmanager
def _cut_autograd_graph(backbone: nn.Module) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield the feature maps that need a gradient, and the autograd leaves that replace them."""
    feature_maps: list[Tensor] = []
    leaves: list[Tensor] = []

    def detach_outputs(
        module: nn.Module, images: tuple, outputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        detached = tuple(output.detach().requires_grad_(output.requires_grad) for output in outputs)
        feature_maps.extend(output for output in outputs if output.requires_grad)
        leaves.extend(leaf for leaf in detached if leaf.requires_grad)
        return detached

    with backbone.register_forward_hook(detach_outputs):
        yield feature_maps, leaves


class TunedStep:
    """Replaces `train_step`, for a detector alone or inside a DDP wrapper.

    Ranks capture new sizes at different steps, so nothing inside a graph may communicate. The graph
    is cut where an all-reduce starts, and around a SciPy assignment or an optimizer that needs the host.
    """

    def __init__(
        self,
        detector: SetPredictionDetector,
        plan: ExecutionPlan,
        optim_wrapper: GuardedOptimWrapper,
        moving_average: MovingAverage | None = None,
    ) -> None:
        self.detector = detector
        self.optim_wrapper = optim_wrapper
        self.moving_average = moving_average
        self.buckets = ShapeBuckets(plan.grid, plan.step_graphs)
        self.compute_model = ComputeModel(detector.train(), plan.dtype, plan.attention_backend)
        self.compute_model.model.criterion.assigner.backend = plan.assignment_backend
        if plan.fused_norms:
            fuse_norms(self.compute_model.model)
        self._normalizer = ImageNormalizer(self.compute_model.model.data_preprocessor)
        self.compiler = Compiler(
            nn.ModuleList([self._normalizer, self.compute_model.model]), plan.compiled
        )
        self.runner = CudaGraphRunner(self.compute_model.device, plan.step_graphs)
        self._statistics = RunningStatisticsGuard(detector)
        self._all_reduce = AsyncAllReduce() if get_world_size() > 1 else None
        gradient_buckets = (
            self.compute_model.gradient_buckets
        )  # Allocated now, outside the graphs' pool.
        self._accumulator = None
        if optim_wrapper.accumulates_gradients:
            self._accumulator = GradientAccumulator(gradient_buckets)
        self._previous_losses: PendingLosses | None = None
        self._average_weight = 0.0

    def __call__(self, data: dict, optim_wrapper: object = None) -> dict[str, float]:
        """Launch a step, and return losses for the log. With graphs, they are the previous step's."""
        losses = self.launch(data)
        logged_losses = self._previous_losses or losses
        self._previous_losses = losses if self.runner.enabled else None
        return logged_losses.wait()

    def reload_weights(self) -> None:
        """Adopt the weights and statistics that something else has loaded into the detector."""
        self.compute_model.reload_weights()
        self._statistics.reset()

    def launch(self, batch: dict) -> PendingLosses:
        """Queue one step on the device, without waiting for it."""
        wrapper = self.optim_wrapper
        loss_factor = wrapper.count_backward()
        if self.moving_average is not None:
            self._average_weight = self.moving_average.advance_schedule()
        scalars = [loss_factor, wrapper.should_update(), self._average_weight]
        scalars += wrapper.get_learning_rates()
        inputs = upload_step_inputs(batch, scalars, self.detector, self.buckets, self.runner)

        captures_update = self.runner.enabled and wrapper.can_capture_update()
        key = (
            inputs.images.shape,
            inputs.images.dtype,
            inputs.targets.labels.shape,
            captures_update,
        )
        run = partial(self._run_step, key, inputs, captures_update)
        output = self.compiler.run_with_fallback(
            run, inputs.images.shape, is_replay=key in self.runner
        )
        losses = PendingLosses(output.loss_names, Readback(output.losses))
        if output.gradient_norm is not None and wrapper.should_update():
            wrapper.record_gradient_norm(output.gradient_norm)
        return losses

    def _run_step(self, key: Hashable, inputs: StepInputs, captures_update: bool) -> _StepOutput:
        if captures_update and key not in self.runner:
            self._attach_gradients()
            self.optim_wrapper.initialize_state()
        return self.runner.run(key, partial(self._compute_step, inputs, captures_update))

    def _compute_step(self, inputs: StepInputs, captures_update: bool) -> _StepOutput:
        if self.runner.is_warming_up:
            with self._preserve_state():
                return _StepOutput(*self._compute_gradients(inputs), None)
        loss_names, losses = self._compute_gradients(inputs)
        if not captures_update:
            self.runner.run_on_host(self._update_on_host)
            return _StepOutput(loss_names, losses, None)
        scalars = inputs.scalars
        gradient_norm = self.optim_wrapper.update_on_device(
            scalars[FIRST_LEARNING_RATE:], scalars[IS_UPDATE_STEP] > 0
        )
        self._update_averages(scalars[AVERAGE_WEIGHT])
        return _StepOutput(loss_names, losses, self.runner.copy_to_buffer("norm", gradient_norm))

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Undo what a warm-up adds to the running statistics and the accumulated gradients."""
        tensors = get_running_statistics(self.detector)
        tensors += self._accumulator.sums if self._accumulator else []
        saved_tensors = [tensor.clone() for tensor in tensors]
        try:
            yield
        finally:
            for tensor, saved_tensor in zip(tensors, saved_tensors, strict=True):
                tensor.copy_(saved_tensor)

    def _compute_losses(self, inputs: StepInputs) -> dict[str, Tensor]:
        model = self.compute_model.model
        with self.compute_model.autocast():
            images = self._normalizer(inputs.images, inputs.sizes)
            step = model.compute_matching_costs(images, inputs.sizes, inputs.targets)
        matches = self._match_targets(step.costs, inputs.targets.valid.sum(1))
        counts = model.count_targets(step.targets, matches)
        if self._all_reduce is not None:
            counts = self.runner.copy_to_buffer("counts", counts)
            self.runner.run_on_host(partial(self._average_counts, counts))
        return model.compute_losses(step, matches, counts)

    def _compute_gradients(self, inputs: StepInputs) -> tuple[list[str], Tensor]:
        """Overwrite the gradient buckets. Return the losses' names and values, the total first."""
        self.compute_model.reload_weights(trained_only=True)
        with _cut_autograd_graph(self.compute_model.model.backbone) as (feature_maps, leaves):
            losses = self._compute_losses(inputs)
        terms = torch.stack(list(losses.values()))
        total = terms.sum()
        values = self.runner.copy_to_buffer("losses", torch.cat([total[None], terms]).detach())

        scale = (inputs.scalars[LOSS_FACTOR] * self.optim_wrapper.loss_scale).to(total.dtype)
        feature_gradients = self.compute_model.compute_bucket_gradients(
            TRANSFORMER, [total], [scale], leaves
        )
        self._complete_bucket(TRANSFORMER, inputs)
        self.compute_model.compute_bucket_gradients(BACKBONE, feature_maps, feature_gradients)
        self._statistics.gather()
        self._complete_bucket(BACKBONE, inputs)
        return ["loss", *losses], values

    def _match_targets(self, costs: list[Tensor], target_counts: Tensor) -> Tensor:
        assigner = self.compute_model.model.criterion.assigner
        if assigner.backend == "triton" or not self.runner.enabled:
            return assigner.solve(costs, target_counts)
        costs = [
            self.runner.copy_to_buffer(f"costs {index}", cost) for index, cost in enumerate(costs)
        ]
        target_counts = self.runner.copy_to_buffer("target counts", target_counts)
        shape = (sum(map(len, costs)), *costs[0].shape[1:3])
        matches = self.runner.get_buffer("matches", shape, torch.long).fill_(-1)
        self.runner.run_on_host(lambda: matches.copy_(assigner.solve(costs, target_counts)))
        return matches

    def _average_counts(self, counts: Tensor) -> None:
        assert self._all_reduce is not None
        self._all_reduce.start(counts)
        self._all_reduce.wait()

    def _complete_bucket(self, index: int, inputs: StepInputs) -> None:
        if self._accumulator is not None:
            self._accumulator.accumulate(index, inputs.scalars[IS_UPDATE_STEP] > 0)
        if self._all_reduce is not None:
            self.runner.run_on_host(partial(self._average_bucket, index))

    def _average_bucket(self, index: int) -> None:
        """Average one bucket. The transformer's all-reduce overlaps the backbone's backward pass."""
        assert self._all_reduce is not None
        if self.optim_wrapper.should_update():
            self._all_reduce.start(self.compute_model.gradient_buckets[index])
        if index == BACKBONE:
            self._all_reduce.start(self._statistics.current)
            self._all_reduce.wait()

    def _attach_gradients(self) -> None:
        for parameter, gradient in self.compute_model.gradients.items():
            parameter.grad = gradient

    def _update_on_host(self) -> None:
        if self.optim_wrapper.should_update():
            self._attach_gradients()
            self.optim_wrapper.step()
        self._update_averages(self._average_weight)

    def _update_averages(self, weight: Tensor | float) -> None:
        self._statistics.commit()
        if self.moving_average is not None:
            self.moving_average.update(weight)
