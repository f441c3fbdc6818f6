"""Importing this module registers every component in MMDetection's registries."""

from .compat.config_hooks import install_config_hooks
from .configuration.override_tracking import on_config_created, on_options_merged

# isort: split
from .acceleration import mmdet_attention, tuning_hook
from .backbones import depatch_pvt, dilated_resnet, hgnet, resnet_d, windowed_vit
from .checkpoints import loading
from .data import dataset, tile_sampler
from .data.transforms import augmentations, mosaic_mixup, resize
from .detectors import detector
from .evaluation import metrics
from .heads import delta_head, distribution_head, grouped_head, instance_head, mask_head
from .layers import (
    conditional_attention,
    deformable_attention,
    region_attention,
    row_column_attention,
)
from .losses import distribution_terms, sampled_masks, set_loss
from .necks import hybrid_encoder, projector
from .training import (
    augmentation_schedule,
    checkpoint_hook,
    detection_job,
    ema,
    history,
    hooks,
    layer_decay,
    report,
    shape_grouping,
    tiled_loops,
)
from .transformers import dynamic_encoder, grouped_queries, pixel_decoder, queries, refinement

install_config_hooks(on_config_created, on_options_merged)
