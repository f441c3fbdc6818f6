"""Importing this module registers dpt_tiny, dpt_small and dpt_medium in timm."""

from typing import Any

from timm.models import FeatureInfo, register_model
from torch import nn

from .backbones.classifier import DePatchPVTClassifier
from .backbones.depatch_pvt import EMBED_DIMS, STRIDES, DePatchPVT
from .checkpoints.loading import DPT_WEIGHTS_URL, load_weights

_PRETRAINED_CFG = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "interpolation": "bicubic",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "num_classes": 1000,
    "classifier": "head",
    "first_conv": "backbone.stages.0.embedding.projection",
}


def _create_dpt(
    arch: str,
    pretrained: bool,
    features_only: bool = False,
    in_chans: int = 3,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict | None = None,
    cache_dir: Any = None,
    **settings: Any,
) -> nn.Module:
    """Build a classifier or a feature extractor from the arguments of `timm.create_model`."""
    model: Any
    if features_only:
        for classifier_setting in ("num_classes", "drop_rate", "global_pool"):
            settings.pop(classifier_setting, None)
        settings["out_indices"] = [index % 4 for index in settings.get("out_indices", range(4))]
        model = DePatchPVT(arch, in_channels=in_chans, **settings)
        stages = [
            {"num_chs": channels, "reduction": stride, "module": f"stages.{index}"}
            for index, (channels, stride) in enumerate(zip(EMBED_DIMS, STRIDES, strict=True))
        ]
        model.feature_info = FeatureInfo(stages, model.out_indices)
    else:
        model = DePatchPVTClassifier(arch=arch, in_channels=in_chans, **settings)
    overlay = pretrained_cfg_overlay or {}
    model.pretrained_cfg = {**_PRETRAINED_CFG, "architecture": f"dpt_{arch}", **overlay}
    model.default_cfg = model.pretrained_cfg
    if pretrained:
        if "file" not in overlay:
            raise RuntimeError(
                "pretrained=True needs a local file, because no model hub has DPT's weights. "
                f"Download them ({DPT_WEIGHTS_URL}), and pass pretrained_cfg_overlay=dict(file=PATH), "
                "or --pretrained-path to timm's scripts."
            )
        load_weights(model, overlay["file"])
    return model


@register_model
def dpt_tiny(pretrained: bool = False, **settings: Any) -> nn.Module:
    return _create_dpt("tiny", pretrained, **settings)


@register_model
def dpt_small(pretrained: bool = False, **settings: Any) -> nn.Module:
    return _create_dpt("small", pretrained, **settings)


@register_model
def dpt_medium(pretrained: bool = False, **settings: Any) -> nn.Module:
    return _create_dpt("medium", pretrained, **settings)
