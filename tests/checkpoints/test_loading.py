"""`load_weights` and the `PublishedWeights` initializer."""

import pytest
import torch
from mmdet.registry import MODELS
from torch.testing import assert_close

from detr_plugins import load_weights
from detr_plugins.checkpoints.download import get_download_path
from detr_plugins.errors import InputError

from ..support.models import build_tiny_model, perturb_weights


def test_mmdet_2_layout_and_nan_weights_are_rejected(tmp_path):
    model = build_tiny_model("detr_r50")
    mmdet_2_state = {
        key.replace("transformer.", "bbox_head.transformer."): tensor
        for key, tensor in model.state_dict().items()
    }
    nan_state = {"neck.convs.0.conv.bias": torch.tensor([torch.nan])}
    for state_dict, message in ((mmdet_2_state, "MMDetection 2"), (nan_state, "not finite")):
        torch.save(state_dict, tmp_path / "w.pth")
        with pytest.raises(InputError, match=message):
            load_weights(model, tmp_path / "w.pth")


def test_published_weights_are_loaded_after_child_initialization(tmp_path):
    source = perturb_weights(MODELS.build({"type": "MobileNetV2", "widen_factor": 0.25}))
    torch.save(source.state_dict(), tmp_path / "w.pth")
    init_cfg = {"type": "PublishedWeights", "checkpoint": str(tmp_path / "w.pth")}
    backbone = MODELS.build({"type": "MobileNetV2", "widen_factor": 0.25, "init_cfg": init_cfg})
    backbone.init_weights()
    assert_close(backbone.state_dict(), source.state_dict())
    assert get_download_path("open-mmlab://mmdet/mobilenet_v2").name.startswith("mobilenet_v2")
