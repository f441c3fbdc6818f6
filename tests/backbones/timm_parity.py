"""Comparing a backbone with timm's implementation."""

import torch
from torch.testing import assert_close

from detr_plugins import load_weights
from detr_plugins.checkpoints.reading import Checkpoint


@torch.no_grad()
def assert_matches_timm(backbone, timm_model):
    """Load the weights of `timm_model` into `backbone`, and compare the last three feature maps."""
    name = timm_model.pretrained_cfg["architecture"]
    load_weights(backbone, Checkpoint(name, None, timm_model.state_dict(), {}))
    backbone.eval()
    images = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    expected = timm_model.eval().forward_intermediates(images, 3, intermediates_only=True)
    assert_close(list(backbone(images)), expected, atol=1e-3, rtol=1e-3)
