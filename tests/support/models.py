"""Small models and synthetic batches."""

import re
from copy import deepcopy

import torch
from mmdet.registry import MODELS

from detr_plugins.acceleration.self_check.comparison import fix_sampling_points
from detr_plugins.acceleration.synthetic_batches import make_synthetic_batch
from tools.toys import make_tiny_config

VARIANTS = [
    "detr_r50",
    "deformable_detr_r50",
    "deformable_detr_r50_refine",
    "deformable_detr_r50_two_stage",
    "deformable_detr_r50_single_scale",
    "anchor_detr_r50",
    "dab_detr_r50",
    "dn_detr_r50",
    "dino_r50",
    "mask_dino_r50",
    "dynamic_detr_r50",
    "rtdetr_v2_r18",
    "dfine_s",
    "rf_detr_nano",
    "rf_detr_seg_nano",
]


def build_model(config, seed=0):
    torch.manual_seed(seed)
    return MODELS.build(deepcopy(config.model))  # MMDetection's models modify their configs.


def perturb_weights(model, amount=0.03):
    """Add seeded noise, because zero-initialized layers and identity norms would hide errors."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            is_constant = re.search("data_preprocessor|criterion|keep_probability", name)
            if tensor.is_floating_point() and not is_constant:
                std = amount if tensor.ndim < 2 else amount * 8 / tensor[0].numel() ** 0.5
                tensor += (std * torch.randn(tensor.shape, generator=generator)).to(tensor)
    return model


def build_tiny_model(name, **settings):
    return perturb_weights(build_model(make_tiny_config(name, **settings)))


def build_with_overrides(name, overrides=None):
    """Build a tiny, unperturbed model. `overrides` has dotted keys below `model`."""
    config = make_tiny_config(name)
    config.merge_from_dict({f"model.{key}": value for key, value in (overrides or {}).items()})
    return build_model(config)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def make_batch(sizes=((96, 128), (80, 101)), counts=(3, 2), seed=0, classes=3):
    """Return a batch of images with these `sizes`, and `counts` targets with masks."""
    return make_synthetic_batch(sizes, counts, seed, classes, with_masks=True)


def disable_randomness(model):
    """Remove the denoising noise and fix the mask sampling points, so that two copies agree."""
    if model.denoising is not None:
        model.denoising.noise.label_noise = model.denoising.noise.box_noise = 0.0
    fix_sampling_points(model.criterion)
    return model


def compute_losses(model, batch):
    return model(**model.data_preprocessor(batch, True), mode="loss")


def get_gradients(model):
    return {
        name: parameter.grad.clone()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
