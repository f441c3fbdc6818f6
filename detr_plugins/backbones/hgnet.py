"""D-FINE's backbone, built from timm's blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ..layers.activation_checkpointing import enable_activation_checkpointing


class ScalarAffine(nn.Module):
    """A learned scalar scale and bias. timm's equivalent would upcast 16-bit feature maps to fp32."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.scale[0]).add_(self.bias[0])  # 0-D tensors do not promote the dtype.


@MODELS.register_module()
class HGNetV2(BaseModule):
    """HGNetV2, with timm's parameter names. Its stages have the strides 4, 8, 16 and 32.

    Args:
        arch: 'b0' to 'b6'.
        out_indices: The 0-based stages whose feature maps are returned. Later stages are dropped.
        stem: The stem's hidden and output channels, instead of those of `arch`.
        stages: The stages, instead of those of `arch`. Each is a list as in timm: input, hidden and
            output channels; number of blocks; whether it downsamples; whether it uses light blocks;
            kernel size; layers per block.
        affine: Follow each ReLU with a learned scalar scale and bias. By default, true up to 'b3'.
        frozen: Freeze the stem and every BatchNorm.
        with_cp: Use activation checkpointing in each stage.
        init_cfg: The weight initialization config, as for any MMDetection backbone.
    """

    def __init__(
        self,
        arch: str = "b0",
        out_indices: Sequence[int] = (1, 2, 3),
        stem: Sequence[int] | None = None,
        stages: Sequence[Sequence[int]] | None = None,
        affine: bool | None = None,
        frozen: bool = False,
        with_cp: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        from timm.models import hgnet  # timm is slow to import.

        super().__init__(init_cfg)
        if f"hgnetv2_{arch}" not in hgnet.model_cfgs:
            raise ValueError(f"arch must be one of 'b0' to 'b6', not {arch!r}.")
        timm_config = dict(hgnet.model_cfgs[f"hgnetv2_{arch}"])
        timm_config["stem_chs"] = stem or timm_config["stem_chs"]
        timm_config |= {f"stage{number}": stage for number, stage in enumerate(stages or (), 1)}
        if affine is None:
            affine = arch <= "b3"
        timm_model = hgnet.HighPerfGpuNet(
            timm_config, num_classes=0, head_hidden_size=None, use_lab=affine
        )
        self.stem = timm_model.stem
        self.stages = timm_model.stages[: max(out_indices) + 1]
        self.out_indices = out_indices
        self.frozen = frozen
        for block in list(self.modules()):
            if isinstance(block, hgnet.ConvBNAct):
                block.bn.requires_grad_(not frozen)
                if block.use_act:
                    block.act = nn.ReLU(inplace=True)
                    block.add_module("lab", ScalarAffine() if affine else nn.Identity())
        self.stem.requires_grad_(not frozen)
        if with_cp:
            for stage in self.stages:
                enable_activation_checkpointing(stage)

    def train(self, mode: bool = True) -> "HGNetV2":
        super().train(mode)
        for module in self.modules():
            if self.frozen and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def _forward_stem(self, images: Tensor) -> Tensor:
        """Max-pool over zero padding, as D-FINE does. timm's stem ignores the padding there."""
        stem = self.stem
        padding = 0, 1, 0, 1
        x = F.pad(stem.stem1(images), padding)
        conv_branch = stem.stem2b(F.pad(stem.stem2a(x), padding))
        return stem.stem4(stem.stem3(torch.cat([stem.pool(x), conv_branch], 1)))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        feature_maps = [self._forward_stem(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return tuple(feature_maps[index + 1] for index in self.out_indices)
