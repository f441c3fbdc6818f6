"""Speeding up the deformable attention of an MMDetection model in place."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmcv.ops import MultiScaleDeformableAttention
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from ..compat.allocators import keep_freed_host_memory
from ..compat.distributed import unwrap_model
from ..errors import InputError
from ..layers.deformable_attention import apply_deformable_attention, project_query
from ..ops.attention import FeatureLevels
from .attention_backends import list_attention_backends, use_attention_backend
from .execution_plan import make_eager_plan
from .fp32_casts import insert_fp32_casts
from .self_check.fallback import select_verified_plan


class AcceleratedAttention(MultiScaleDeformableAttention):
    """mmcv's module on this package's operator. As a subclass, it keeps its special initialization."""

    backend = "auto"

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        *,
        reference_points: Tensor,
        spatial_shapes: Tensor,
        level_start_index: Tensor,
        **_: Any,
    ) -> Tensor:
        identity = query if identity is None else identity
        value = query if value is None else value
        query = query if query_pos is None else query + query_pos
        if not self.batch_first:
            query = query.transpose(0, 1)
            value = value.transpose(0, 1)
        levels = FeatureLevels(
            spatial_shapes.long().contiguous(), level_start_index.long().contiguous()
        )
        anchors = reference_points.expand(len(query), -1, self.num_levels, -1)
        output = apply_deformable_attention(
            self, project_query(self, query), value, key_padding_mask, anchors, levels
        )
        return self.dropout(output if self.batch_first else output.transpose(0, 1)) + identity


def accelerate(model: nn.Module, backend: str = "auto") -> int:
    """Move every mmcv deformable attention onto this package's operator, and prepare for bf16.

    The parameters and their names do not change.

    Args:
        model: An MMDetection model, which is modified in place.
        backend: The attention backend: 'auto', 'triton', 'mmcv', 'cpu' or 'reference'.

    Returns:
        The number of attention modules that were moved.
    """
    module_types = (MultiScaleDeformableAttention, AcceleratedAttention)
    modules: list[Any] = [module for module in model.modules() if type(module) in module_types]
    if not modules:
        raise InputError(
            f"{type(unwrap_model(model)).__name__} has no MultiScaleDeformableAttention of mmcv's "
            "to accelerate. Remove AccelerateHook; this package's own models do not need it."
        )
    for module in modules:
        module.__class__ = AcceleratedAttention
        module.backend = backend
    insert_fp32_casts(model)
    if not modules[0].value_proj.weight.is_cuda:
        keep_freed_host_memory()
    return len(modules)


@HOOKS.register_module()
class AccelerateHook(Hook):
    """Calls `accelerate` on the runner's model.

    Args:
        bf16: Also train under bf16 autocast, on a CPU too.
        backend: The attention backend: 'auto', 'triton', 'mmcv', 'cpu' or 'reference'.
    """

    priority = "VERY_HIGH"  # Before EMAHook copies the model.

    def __init__(self, bf16: bool = False, backend: str = "auto") -> None:
        self.bf16 = bf16
        self.backend = backend

    def before_run(self, runner: Runner) -> None:
        module_count = accelerate(runner.model, self.backend)
        requested_plan = make_eager_plan(runner.model, "bf16" if self.bf16 else "fp32")
        self._exit_stack = ExitStack()
        plan = select_verified_plan(requested_plan, runner.model)
        self._exit_stack.enter_context(use_attention_backend(runner.model, plan.attention_backend))
        backends = ", ".join(list_attention_backends(runner.model))
        runner.logger.info(f"AccelerateHook moved {module_count} attention modules to {backends}.")

    def after_run(self, runner: Runner) -> None:
        self._exit_stack.close()

    def before_train(self, runner: Runner) -> None:
        if not self.bf16:
            return
        original_context = runner.optim_wrapper.optim_context
        device_type = next(runner.model.parameters()).device.type

        @contextmanager
        def optim_context(model: nn.Module) -> Iterator[None]:
            with original_context(model), torch.autocast(device_type, torch.bfloat16):
                yield

        runner.optim_wrapper.optim_context = optim_context
