"""How a model runs on its device, decided once."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import torch
from mmengine.dist import get_world_size
from torch import nn

from ..detectors.detector import SetPredictionDetector
from ..errors import InputError
from ..layers.activation_checkpointing import has_activation_checkpointing
from ..ops.assignment import choose_assignment_backend
from ..ops.backends import BACKENDS_BY_SPEED, choose_backend, find_unsupported_reason
from ..ops.precision import has_native_bf16
from . import cuda_graphs
from .attention_backends import list_attention_backends
from .preprocessing import is_supported_preprocessor
from .rewrites.fused_norms import is_fusable_norm

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Compilation and a finer grid cost about a minute, and save milliseconds in each step.
LONG_RUN_STEPS = 5000
LONG_RUN_GRID = 64
SHORT_RUN_GRID = 128


class Component(StrEnum):
    """What the self-check verifies, and can disable, one at a time."""

    ATTENTION = "the attention kernels"
    ASSIGNMENT = "the assignment kernel"
    NORMS = "the BatchNorm kernels"
    STEP = "the training step"
    COMPILATION = "the compiled layers"
    PREDICTION = "prediction"
    RESIZE = "resizing on the GPU"


@dataclass(frozen=True)
class ExecutionPlan:
    """The defaults are the model's own eager training step and prediction."""

    dtype: torch.dtype = torch.float32
    attention_backend: str | None = None  # What 'auto' means, if there is deformable attention.
    assignment_backend: str = "scipy"  # For the tuned step.
    fused_norms: bool = False  # Whether the tuned step runs BatchNorm on the Triton kernels.
    tuned_step: bool = False
    tuned_prediction: bool = False
    step_graphs: bool = False
    prediction_graphs: bool = False
    device_resize: bool = False  # Whether `Predictor` uploads images before it resizes them.
    compiled: bool = False
    grid: int = 1  # Varying training sizes are padded to multiples of this.
    untuned_reason: str = field(default="", repr=False, compare=False)  # Why `tuned_step` is false.

    @property
    def precision(self) -> str:
        return next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)

    def __str__(self) -> str:
        only_step_has_graphs = self.step_graphs and not self.prediction_graphs
        features = {
            self.precision: True,
            "the tuned step": self.tuned_step,
            "tuned prediction": self.tuned_prediction and not self.tuned_step,
            "eager prediction": self.tuned_step and not self.tuned_prediction,
            "eager steps": not (self.tuned_step or self.tuned_prediction),
            "compiled layers": self.compiled,
            "CUDA graphs": self.step_graphs or (self.prediction_graphs and not self.tuned_step),
            "prediction without graphs": self.tuned_prediction and only_step_has_graphs,
            f"sizes padded to multiples of {self.grid}": self.tuned_step and self.grid > 1,
            "fused BatchNorm": self.tuned_step and self.fused_norms,
            "matching on the GPU": self.tuned_step and self.assignment_backend == "triton",
            "resizing on the GPU": self.device_resize,
            f"the {self.attention_backend} attention backend": self.attention_backend is not None,
        }
        return ", ".join(feature for feature, is_used in features.items() if is_used)

    def disable_component(self, component: Component, device: torch.device) -> "ExecutionPlan":
        """Return the plan to try after `component` failed. A step's graphs go before the step."""
        match component:
            case Component.ATTENTION:
                failed_index = BACKENDS_BY_SPEED.index(self.attention_backend or "")
                backend = next(
                    name
                    for name in BACKENDS_BY_SPEED[failed_index + 1 :]
                    if find_unsupported_reason(name, device.type) is None
                )
                return replace(self, attention_backend=backend)
            case Component.ASSIGNMENT:
                return replace(self, assignment_backend="scipy")
            case Component.NORMS:
                return replace(self, fused_norms=False)
            case Component.RESIZE:
                return replace(self, device_resize=False)
            case Component.COMPILATION:
                return replace(self, compiled=False)
            case Component.STEP if self.step_graphs:
                return replace(self, step_graphs=False, compiled=False, grid=1)
            case Component.STEP:
                reason = "its self-check failed"
                return replace(self, tuned_step=False, compiled=False, untuned_reason=reason)
            case Component.PREDICTION if self.prediction_graphs:
                return replace(self, prediction_graphs=False)
            case _:
                return replace(self, tuned_prediction=False)


def choose_dtype(precision: str | None, device: torch.device, tunable: bool = False) -> torch.dtype:
    """Resolve `precision`. 'auto' is native bf16, or else fp16 for `tunable` models on tensor cores."""
    if precision in PRECISIONS:
        return PRECISIONS[precision]
    if precision not in (None, "auto"):
        raise InputError(
            f"precision={precision!r} is not supported. Use 'auto' or one of {list(PRECISIONS)}."
        )
    if has_native_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if tunable and has_tensor_cores else torch.float32


def _find_untunable_reason(model: nn.Module) -> str | None:
    """Return why `model` supports neither tuned prediction nor the tuned step, or None."""
    if not isinstance(model, SetPredictionDetector) or model.mask_head is not None:
        return "this model's heads synchronize with the host"
    if not is_supported_preprocessor(model.data_preprocessor):
        return "data_preprocessor is not a DetDataPreprocessor without batch_augments"
    if next(model.parameters()).device.type not in ("cpu", "cuda"):
        return "it needs a CPU or a CUDA device"
    return None


def _find_untunable_step_reason(model: nn.Module, has_guarded_wrapper: bool) -> str | None:
    if not has_guarded_wrapper:
        return "it needs GuardedOptimWrapper"
    if has_activation_checkpointing(model):
        return "activation checkpointing is on"
    has_sync_norms = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    if get_world_size() > 1 and has_sync_norms:
        return "SyncBN communicates inside the forward pass"
    return _find_untunable_reason(model)


def make_eager_plan(model: nn.Module, precision: str | None = None) -> ExecutionPlan:
    """Return the plan for `tuned=False`, which is fp32 unless `precision` names another."""
    device = next(model.parameters()).device
    dtype = torch.float32 if precision in (None, "auto") else choose_dtype(precision, device)
    backend = choose_backend("auto", device.type) if list_attention_backends(model) else None
    return ExecutionPlan(dtype, backend, untuned_reason="tuned=False")


def make_prediction_plan(model: nn.Module, precision: str | None = None) -> ExecutionPlan:
    device = next(model.parameters()).device
    tunable = _find_untunable_reason(model) is None
    return ExecutionPlan(
        choose_dtype(precision, device, tunable),
        make_eager_plan(model).attention_backend,
        tuned_prediction=tunable,
        prediction_graphs=tunable and cuda_graphs.supports_graphs(device),
    )


def make_training_plan(
    model: nn.Module,
    precision: str | None = None,
    step_count: int = LONG_RUN_STEPS,
    has_guarded_wrapper: bool = True,
    compiled: bool | None = None,
    grid: int | None = None,
) -> ExecutionPlan:
    """Return the plan for a run of `step_count` steps, which decides a `compiled` or `grid` of None."""
    device = next(model.parameters()).device
    plan = make_prediction_plan(model, precision)
    if not has_guarded_wrapper:  # Only `GuardedOptimWrapper` applies a lower default precision.
        plan = replace(plan, dtype=make_eager_plan(model, precision).dtype)
    if reason := _find_untunable_step_reason(model, has_guarded_wrapper):
        return replace(plan, untuned_reason=reason)
    uses_graphs = cuda_graphs.supports_graphs(device)
    is_long_run = step_count >= LONG_RUN_STEPS
    has_triton = find_unsupported_reason("triton", device.type) is None
    graph_grid = LONG_RUN_GRID if is_long_run else SHORT_RUN_GRID
    assert isinstance(model, SetPredictionDetector)
    return replace(
        plan,
        tuned_step=True,
        step_graphs=uses_graphs,
        fused_norms=has_triton and any(map(is_fusable_norm, model.train().modules())),
        compiled=(is_long_run and has_triton) if compiled is None else compiled,
        grid=grid or (graph_grid if uses_graphs else 1),
        assignment_backend=choose_assignment_backend(model.criterion.assigner.backend, device.type),
    )
