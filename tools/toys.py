"""Configs with the same modules as the real ones, but few and narrow layers."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine import Config

from detr_plugins.configuration.configs import (
    ConfigSource,
    load_config,
    set_num_classes,
    strip_weight_initialization,
    uses_set_prediction_detector,
)
from detr_plugins.outputs import OutputType, write_text

MMDET_CONFIGS = {
    "detr": "detr/detr_r50_8xb2-150e_coco.py",
    "deformable": "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
    "refine": "deformable_detr/deformable-detr-refine_r50_16xb2-50e_coco.py",
    "two_stage": "deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py",
    "dab": "dab_detr/dab-detr_r50_8xb2-50e_coco.py",
    "dino": "dino/dino-4scale_r50_8xb2-12e_coco.py",
}


def _load_with_tiny_backbone(source: ConfigSource, classes: int, drop_path: float) -> Config:
    config = load_config(source)
    config.model = strip_weight_initialization(config.model)
    model = config.model
    set_num_classes(model, classes)
    if "ResNet" in model.backbone.type:
        channel_divisor = 32 if model.backbone.depth >= 50 else 8
        model.backbone.update(depth=18, base_channels=8, zero_init_residual=False)
        if "neck" in model:
            model.neck.in_channels = [
                channels // channel_divisor for channels in model.neck.in_channels
            ]
    elif model.backbone.type == "HGNetV2":
        stages = [[8 << n, 8, 16 << n, 1, n > 0, n > 1, 3, 2] for n in range(4)]
        model.backbone.update(stem=[8, 8], stages=stages)
        model.neck.in_channels = [32, 64, 128][-len(model.neck.in_channels) :]
    elif model.backbone.type == "WindowedViT":
        model.backbone.update(
            width=32, depth=3, heads=2, grid=5, global_blocks=[1], out_indices=[0, 2]
        )
        model.neck.in_channels = [32, 32]
    else:
        model.backbone.drop_path_rate = drop_path
    return config


def _shrink_family_modules(model: Any) -> None:
    transformer = model.transformer
    if model.neck.type == "HybridEncoder":
        model.neck.update(width=64, hidden=48, block_width=16, depth=1)
        transformer.encoder_layers, model.denoising.budget = 0, 12
    if "encoder" in transformer:
        transformer.encoder.blocks = 1
        transformer.cross_attention.update(filters=8, finest_cells=2)
    if model.neck.type == "Projector":
        transformer.encoder_layers, transformer.cross_attention.heads = 0, 4
        transformer.queries.groups = model.bbox_head.groups = 3
    elif "pixel_decoder" in transformer:
        transformer.pixel_decoder.lateral_channels, model.denoising.budget = 8, 12
        model.loss.terms[-1].points = model.loss.assigner.match_costs[-1].points = 256


def make_tiny_config(name: ConfigSource, dropout: float = 0.0, classes: int = 3) -> Config:
    """Load a built-in config, with a tiny model of `classes` classes."""
    config = _load_with_tiny_backbone(name, classes, dropout)
    model = config.model
    if uses_set_prediction_detector(config):
        width = 128 if "mask_head" in model else 64
        model.neck.out_channels = width
        model.transformer.update(
            width=width,
            hidden=48,
            encoder_layers=1,
            decoder_layers=2,
            num_queries=12,
            dropout=dropout,
        )
        if "mask_head" in model:
            model.mask_head.update(width=width, lateral_channels=(32, 16, 8))
        _shrink_family_modules(model)
    return config


def make_tiny_mmdet_config(source: str | Path, classes: int = 3) -> Config:
    """Load an MMDetection config, tiny and without dropout. It hard-codes `embed_dims`."""
    config = _load_with_tiny_backbone(
        f"mmdet::{MMDET_CONFIGS[str(source)]}" if source in MMDET_CONFIGS else source, classes, 0.0
    )
    model = config.model
    if model.type == "Mask2Former":
        head = model.panoptic_head
        head.update(in_channels=[8, 16, 32, 64], num_things_classes=classes, num_queries=8)
        head.pixel_decoder.encoder.num_layers, head.transformer_decoder.num_layers = 1, 1
        head.loss_cls.class_weight = [1.0] * classes + [0.1]
        model.panoptic_fusion_head.num_things_classes = classes
        model.data_preprocessor.batch_augments = None
        model.train_cfg.num_points, model.test_cfg.max_per_image = 64, 8
    if "encoder" in model:
        model.num_queries, model.test_cfg.max_per_img = 12, 10
        for stack, depth in ((model.encoder, 1), (model.decoder, 3)):
            stack.num_layers = depth
            stack.layer_cfg.ffn_cfg.update(feedforward_channels=48, ffn_drop=0.0)
            for name in {"self_attn_cfg", "cross_attn_cfg"} & set(stack.layer_cfg):
                if model.type != "DABDETR" or stack is model.encoder:
                    stack.layer_cfg[name].dropout = 0.0
    return config


def shrink_pipeline(steps: Sequence[dict]) -> list[dict]:
    """Replace every resizing transform by a fixed resize to 96 pixels."""
    resize = {"type": "Resize", "scale": (96, 96), "keep_ratio": True}
    return [resize if re.search("Resize|Jitter", str(step)) else step for step in steps]


def make_shapes_config(name: str) -> Config:
    """Make a tiny config that learns the generated shapes from random weights."""
    config = make_tiny_config(name)
    backbone = config.model.backbone
    if "ResNet" in backbone.type:
        backbone.update(norm_eval=False, norm_cfg={"type": "BN"})
    elif backbone.type == "HGNetV2":
        backbone.frozen = False
    if uses_set_prediction_detector(config):
        is_anchor_detr = name.startswith("anchor_detr")  # Its queries come in three patterns.
        config.model.transformer.num_queries = 21 if is_anchor_detr else 20
    for split in ("train", "val", "test"):
        loader = config[f"{split}_dataloader"]
        loader.batch_size, loader.dataset.pipeline = 8, shrink_pipeline(loader.dataset.pipeline)
    config.optim_wrapper.update(paramwise_cfg=None, clip_grad={"max_norm": 1})
    config.optim_wrapper.optimizer.lr, config.randomness = 1e-3, {"seed": 0}
    config.train_cfg.update(max_epochs=12, val_interval=4)
    config.param_scheduler = [{"type": "MultiStepLR", "milestones": [10]}]
    return config


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=make_shapes_config.__doc__)
    parser.add_argument("name", help="a shipped config")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    write_text(options.out, make_shapes_config(options.name).pretty_text, OutputType.NEW_FILE)
