"""Layer-wise learning rate decay for a backbone."""

from typing import Any

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from ..acceleration.optimizer import MergedGroupsConstructor
from ..errors import InputError


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(MergedGroupsConstructor):
    """Multiplies each backbone learning rate by `paramwise_cfg.decay_rate` for each later layer.

    In the backbone, only the weight matrices get weight decay.
    """

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        first_group_index = len(params)
        super().add_params(params, module, prefix, **options)
        decay_rate = self.paramwise_cfg.get("decay_rate", 1)
        if prefix != "backbone" or decay_rate == 1:
            return
        count_layers_above: Any = getattr(module, "count_layers_above", None)
        if count_layers_above is None:
            raise InputError(
                f"decay_rate={decay_rate} needs a backbone with count_layers_above, and "
                f"{type(module).__name__} has none. Set optim_wrapper.paramwise_cfg.decay_rate=1."
            )
        names = {parameter: name for name, parameter in module.named_parameters()}
        for group in params[first_group_index:]:
            (parameter,) = group["params"]
            layer_count = count_layers_above(names[parameter])
            group["lr"] = group.get("lr", self.base_lr) * decay_rate**layer_count
            if parameter.ndim != 2:
                group["weight_decay"] = 0.0
