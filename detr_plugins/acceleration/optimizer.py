"""An optimizer wrapper that never synchronizes with the GPU, and never applies a non-finite gradient."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import Tensor, nn

from ..compat.logs import log_warning, suppress_logging
from ..ops.precision import autocast
from .cuda_graphs import Readback

MIN_LOSS_SCALE = 2**-4
MAX_LOSS_SCALE = 65536.0
LOSS_SCALE_DOUBLING_STEPS = 2000


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """Makes one parameter group for each distinct setting, not one for each parameter.

    Args:
        optim_wrapper_cfg: The config of the optimizer wrapper, with its `optimizer`. Under
            `GuardedOptimWrapper`, Adam and AdamW default to `fused=True`.
        paramwise_cfg: Per-parameter settings, as in mmengine's `DefaultOptimWrapperConstructor`.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        is_guarded = self.optim_wrapper_cfg.get("type") == "GuardedOptimWrapper"
        if is_guarded and self.optimizer_cfg["type"] in ("Adam", "AdamW"):
            self.optimizer_cfg.setdefault("fused", True)
        return super().__call__(model)

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        if prefix:
            super().add_params(params, module, prefix, **options)
            return
        per_parameter_groups: list[dict] = []
        with suppress_logging():
            super().add_params(per_parameter_groups, module, prefix, **options)
        groups: dict[str, dict] = {}
        for settings in per_parameter_groups:
            parameters = settings.pop("params")
            groups.setdefault(repr(settings), {**settings, "params": []})["params"] += parameters
        # mmengine logs the first group's learning rate, so the group with the base one goes first.
        params += sorted(
            groups.values(), key=lambda group: group.get("lr", self.base_lr) != self.base_lr
        )


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """Skips any step whose gradient is not finite. Ranks share their gradients, so all skip together.

    Args:
        bf16: Run forward passes under bf16 autocast. In a run, the plan sets the `dtype`.
        **settings: Passed to mmengine's `OptimWrapper`: `optimizer`, `accumulative_counts` and `clip_grad`.
    """

    initial_loss_scale = 1024.0

    def __init__(self, bf16: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.consecutive_skip_count = 0  # As of the step before the last.
        self.last_gradient_norm: Readback | None = None
        self._captured_settings: list = []
        self._load_count = 0  # Loading a state replaces the tensors that graphs have captured.
        clip_settings = dict(self.clip_grad_kwargs or {})
        is_l2_clip = clip_settings.pop("norm_type", 2) == 2 and set(clip_settings) <= {"max_norm"}
        self._parameters = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        # On Apple's GPUs, fused optimizers have ignored the scale and the flag that `step` sets.
        supports_found_inf = self._parameters[0].device.type in ("cpu", "cuda")
        is_fused = self.optimizer.defaults.get("fused")
        self._guards_on_device = is_l2_clip and supports_found_inf and is_fused
        self._loss_scale: Tensor | None = None

    @property
    def loss_scale(self) -> Tensor | float:
        """Keeps small fp16 gradients from underflowing. It halves at an overflow, and grows slowly."""
        if self.dtype != torch.float16:
            return 1.0
        if self._loss_scale is None:
            self._loss_scale = torch.full(
                (), self.initial_loss_scale, device=self._parameters[0].device
            )
        return self._loss_scale

    def scale_loss(self, loss: Tensor) -> Tensor:
        return super().scale_loss(loss) * self.loss_scale

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), autocast(self._parameters[0].device, self.dtype):
            yield

    @property
    def accumulates_gradients(self) -> bool:
        return self._accumulative_counts > 1

    def count_backward(self) -> float:
        """Count a backward pass that runs elsewhere. Return its loss's factor for accumulation."""
        factor = super().scale_loss(1.0)
        self._inner_count += 1
        return factor

    def get_learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def can_capture_update(self) -> bool:
        """Return whether a graph can hold the update, in which only the learning rates can change."""
        groups = self.optimizer.param_groups
        is_adamw = type(self.optimizer) is torch.optim.AdamW and not groups[0]["amsgrad"]
        if not (self._guards_on_device and is_adamw):
            return False
        settings = [self._load_count, *({**group, "params": None, "lr": None} for group in groups)]
        self._captured_settings = self._captured_settings or settings
        return settings == self._captured_settings

    def initialize_state(self) -> None:
        """Allocate the optimizer's moments by a step that it skips. A capture must not do that."""
        self.optimizer.found_inf = self._parameters[0].new_ones((), dtype=torch.float32)
        self.optimizer.grad_scale = None
        self.optimizer.step()

    def step(self) -> None:
        norm = self._compute_gradient_norm()
        if self._guards_on_device:
            self.optimizer.found_inf = (~norm.isfinite()).float()
            self.optimizer.grad_scale = self._compute_gradient_divisor(norm)
            self.optimizer.step()
        elif norm.isfinite():
            if isinstance(self.loss_scale, Tensor):
                torch._foreach_div_(self._list_gradients(), self.loss_scale)
            if self.clip_grad_kwargs:
                self.clip_func(self._parameters, **self.clip_grad_kwargs)
            self.optimizer.step()
        self._adapt_loss_scale(norm, True)
        self.record_gradient_norm(norm)

    def update_on_device(self, learning_rates: Tensor, is_update_step: Tensor) -> Tensor:
        """Update as `step` does, with tensors for what changes between replays. Return the norm.

        It calls AdamW's kernel itself, so that all parameter groups count their step in one launch.
        """
        norm = self._compute_gradient_norm()
        is_applied = ((norm < math.inf) & is_update_step).float()  # One launch, and false for NaN.
        guard = {"found_inf": 1 - is_applied, "grad_scale": self._compute_gradient_divisor(norm)}
        state = self.optimizer.state
        torch._foreach_add_([entry["step"] for entry in state.values()], is_applied, alpha=1)
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                moments = [state[parameter] for parameter in parameters]
                torch.ops.aten._fused_adamw_.tensor_lr(
                    [parameter.data for parameter in parameters],
                    [parameter.grad for parameter in parameters],
                    [entry["exp_avg"] for entry in moments],
                    [entry["exp_avg_sq"] for entry in moments],
                    [],
                    [entry["step"] for entry in moments],
                    lr=learning_rate,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    **{key: group[key] for key in ("weight_decay", "eps", "amsgrad", "maximize")},
                    **guard,
                )
        self._adapt_loss_scale(norm, is_update_step)
        return norm

    def _list_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _compute_gradient_norm(self) -> Tensor:
        norms = torch.stack(torch._foreach_norm(self._list_gradients()))
        norm = torch.linalg.vector_norm(norms).float()
        return norm / self.loss_scale if self.dtype == torch.float16 else norm

    def _compute_gradient_divisor(self, norm: Tensor) -> Tensor:
        """Return the `grad_scale` by which a fused optimizer unscales and clips the gradients."""
        max_norm = self.clip_grad_kwargs["max_norm"] if self.clip_grad_kwargs else math.inf
        clip_divisor = ((norm + 1e-6) / max_norm).clamp(min=1)
        return clip_divisor * self.loss_scale if self.dtype == torch.float16 else clip_divisor

    def _adapt_loss_scale(self, norm: Tensor, is_update_step: Tensor | bool) -> None:
        if isinstance(scale := self.loss_scale, Tensor):
            growth = torch.where(norm.isfinite(), 2 ** (1 / LOSS_SCALE_DOUBLING_STEPS), 0.5)
            scale.mul_(growth ** (1 * is_update_step))
            scale.clamp_(MIN_LOSS_SCALE, MAX_LOSS_SCALE)

    def record_gradient_norm(self, norm: Tensor) -> None:
        """Start reading this update's norm back, and log the previous update's."""
        previous_norm = self.last_gradient_norm
        self.last_gradient_norm = Readback(norm)
        if previous_norm is None:
            return
        value = float(previous_norm.wait())
        if math.isfinite(value):
            self.consecutive_skip_count = 0
            self.message_hub.update_scalar("train/grad_norm", value)
        else:
            self.consecutive_skip_count += 1
            # In fp16, a few skips are normal, and only lower the loss scale.
            if self.dtype != torch.float16 or self.consecutive_skip_count > 3:
                log_warning("Skipped a step whose gradient was not finite.")

    def load_state_dict(self, state_dict: dict) -> None:
        for group in state_dict["param_groups"]:  # This machine decides, not the one that saved.
            group["fused"] = self.optimizer.defaults.get("fused")
        super().load_state_dict(state_dict)
        self._load_count += 1
