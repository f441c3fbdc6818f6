"""Loading weights into a model with another head."""

import math

import pytest
import torch
from torch.testing import assert_close

from detr_plugins import load_weights
from tools.toys import make_tiny_config

from ..support.checkpoints import save_weights
from ..support.models import build_model


def test_model_with_anchors_loads_detr_encoder_but_not_its_head(tmp_path):
    source_config = make_tiny_config("detr_r50")
    target_config = make_tiny_config("dab_detr_r50")
    for config in (source_config, target_config):
        # As at full size, most weights are in the feed-forward layers.
        config.model.transformer.hidden = 512
    source = build_model(source_config)
    target = build_model(target_config, seed=5)
    initial_head = {key: tensor.clone() for key, tensor in target.bbox_head.state_dict().items()}
    load_weights(target, save_weights(source, tmp_path / "w.pth"))
    assert_close(target.bbox_head.state_dict(), initial_head)
    assert_close(
        target.transformer.encoder[0].attention.state_dict(),
        source.transformer.encoder[0].attention.state_dict(),
    )


@pytest.mark.parametrize("initialization", ["random", "shared_head"])
@torch.no_grad()
def test_box_refinement_initially_preserves_box_sizes(initialization, tmp_path):
    refinement_config = make_tiny_config("deformable_detr_r50_refine")
    shared_head_config = make_tiny_config("deformable_detr_r50")
    for config in (refinement_config, shared_head_config):
        config.model.transformer.decoder_layers = 6
    model = build_model(refinement_config)
    if initialization == "shared_head":
        torch.save(build_model(shared_head_config).state_dict(), tmp_path / "w.pth")
        load_weights(model, tmp_path / "w.pth")
    box_sizes = model(torch.randn(1, 3, 64, 64), mode="tensor").boxes[..., 2:]
    assert_close(box_sizes, torch.full_like(box_sizes, 1 / (1 + math.e**2)))
