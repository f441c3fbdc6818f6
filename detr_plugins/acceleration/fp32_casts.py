"""Lets MMDetection's heads train in bf16, by keeping their sensitive layers and losses in fp32."""

from typing import Any

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.utils import apply_to
from torch import Tensor, nn

from ..detectors.detector import SetPredictionDetector
from ..layers.basic import Float32Linear
from ..ops.precision import upcast_to_fp32

# Their modules call mmcv's ops, which have no bf16.
_FP32_INPUT_PACKAGES = ("mmdet.models.losses", "mmdet.models.roi_heads.roi_extractors")


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _upcast_nested(values: Any) -> Any:
    return apply_to(values, _is_float_tensor, upcast_to_fp32)


def _upcast_inputs(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    return _upcast_nested(args), _upcast_nested(kwargs)


def _upcast_outputs(module: nn.Module, args: tuple, output: Any) -> Any:
    return _upcast_nested(output)


def insert_fp32_casts(model: nn.Module) -> None:
    """Modify `model` in place. Its state dict, and its results outside autocast, do not change."""
    if any(isinstance(module, SetPredictionDetector) for module in model.modules()):
        return  # It has its own casts.
    for module in model.modules():
        if type(module) is nn.Linear and module.out_features in (2, 4):  # Points and boxes.
            module.__class__ = Float32Linear
        elif isinstance(module, BaseDenseHead):  # Its outputs go on to matching and NMS.
            module.register_forward_hook(_upcast_outputs)
        elif type(module).__module__.startswith(_FP32_INPUT_PACKAGES):
            module.register_forward_pre_hook(_upcast_inputs, with_kwargs=True)
