"""Per-batch hooks: NaN detection, the validation loss, labels for drawing, BatchNorm statistics."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_gather_object, all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from mmengine.utils import apply_to
from torch import Tensor, nn

from ..acceleration.step_state import RunningStatisticsGuard
from ..acceleration.tuned_step import TunedStep
from ..compat.distributed import unwrap_model
from ..errors import InputError
from ..ops.precision import autocast


@HOOKS.register_module()
class NonFiniteHook(Hook):
    """Stops a run whose gradients stay non-finite, and names the source.

    Args:
        patience: The number of consecutive skipped steps at which the run stops.
    """

    def __init__(self, patience: int = 20) -> None:
        self.patience = patience

    def after_train_iter(self, runner: Runner, data_batch: Any, outputs: Any, **_: Any) -> None:
        if getattr(runner.optim_wrapper, "consecutive_skip_count", 0) >= self.patience:
            source = _find_non_finite_source(unwrap_model(runner.model), data_batch)
            loss_names = [name for name in outputs if not torch.as_tensor(outputs[name]).isfinite()]
            raise FloatingPointError(
                f"{self.patience} consecutive steps had non-finite gradients, and were skipped. Source: "
                f"{source}. Non-finite losses: {loss_names or 'none'}. Try a lower learning rate."
            )


@torch.no_grad()
def _find_non_finite_source(model: Any, data_batch: dict) -> str:
    for name, tensor in model.state_dict().items():
        if not tensor.isfinite().all():
            return f"the weights {name}"
    for image, sample in zip(data_batch["inputs"], data_batch["data_samples"], strict=True):
        if not image.isfinite().all():
            return f"the pixels of {sample.get('img_path', 'an image')}"
    non_finite_modules: list[str] = []

    def check_module_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        def check_tensor(tensor: Tensor) -> None:
            if not tensor.isfinite().all():
                non_finite_modules.append(name)

        apply_to(output, torch.is_tensor, check_tensor)

    with ExitStack() as hook_handles:
        for name, module in model.named_modules():
            if not list(module.children()):
                hook_handles.enter_context(
                    module.register_forward_hook(partial(check_module_output, name))
                )
        model.eval()(**model.data_preprocessor(data_batch), mode="tensor")
    if non_finite_modules:
        return f"the output of {non_finite_modules[0]}"
    return "the loss or the backward pass"


@HOOKS.register_module()
class ValidationLossHook(Hook):
    """Adds each loss term to the validation metrics, if the config has `validation_loss = True`."""

    priority = "HIGHEST"  # It runs before the hooks that log the metrics.

    def before_val_epoch(self, runner: Runner) -> None:
        self._batch_losses: dict[str, list[float]] = defaultdict(list)

    @torch.no_grad()
    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        if runner.cfg.get("validation_loss"):
            model = unwrap_model(runner.model)
            data = model.data_preprocessor(data_batch)
            if any("gt_instances" not in sample for sample in data["data_samples"]):
                raise InputError(
                    "validation_loss=True needs LoadAnnotations in the validation pipeline."
                )
            dtype = getattr(runner.optim_wrapper, "dtype", torch.float32)
            with autocast(data["inputs"].device, dtype):
                _, losses = model.parse_losses(model(**data, mode="loss"))
            for name, value in losses.items():
                self._batch_losses[name].append(float(value))

    def after_val_epoch(self, runner: Runner, metrics: dict) -> None:
        if runner.cfg.get("validation_loss"):
            losses_by_rank = all_gather_object(dict(self._batch_losses))
            for name in losses_by_rank[0]:
                values = [value for losses in losses_by_rank for value in losses.get(name, [])]
                metrics[f"val_{name}"] = sum(values) / len(values)
                # mmengine would log the mean over all validations of any scalar named 'loss'.
                runner.message_hub.log_scalars.pop(f"val/val_{name}", None)


@HOOKS.register_module()
class LabelsForDrawingHook(Hook):
    """Sets each result's `gt_instances` in the original image's pixels, where MMDetection draws them."""

    priority = "VERY_HIGH"

    def after_val_iter(self, runner: Runner, outputs: Any, **_: Any) -> None:
        for sample in outputs:
            if "truth" in sample:
                boxes = torch.tensor(sample.truth.xyxy_boxes)
                labels = torch.tensor(sample.truth.labels)
                sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)

    after_test_iter = after_val_iter


@HOOKS.register_module()
class RunningStatisticsHook(Hook):
    """Keeps the running statistics of BatchNorm layers in training mode finite, and equal on all ranks.

    A skipped step must leave no NaN in them. Each rank still normalizes by its own batch.
    """

    priority = "VERY_HIGH"  # It runs before the EMA update.

    def before_train_epoch(self, runner: Runner) -> None:
        is_tuned = isinstance(runner.model.train_step, TunedStep)  # That step guards them itself.
        self._guard = None if is_tuned else RunningStatisticsGuard(runner.model.train())

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        if self._guard is not None and len(self._guard.current):
            self._guard.gather()
            all_reduce(self._guard.current, "mean")
            self._guard.commit()
