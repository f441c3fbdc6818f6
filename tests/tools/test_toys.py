import pytest
import torch
from mmengine import Config

from detr_plugins.backbones.depatch_pvt import DEPTHS
from detr_plugins.configuration.configs import list_built_in_configs
from tools.toys import make_shapes_config

from ..support.models import build_model, compute_losses, make_batch

# Stock detectors are not shrunk, so only their smallest size is built.
NAMES = [
    name
    for name in list_built_in_configs()
    if not name.startswith(("retinanet", "mask_rcnn")) or name.endswith("tiny")
]


@pytest.mark.parametrize("name", NAMES)
def test_toy_config_builds_a_model(name, monkeypatch):
    for arch in DEPTHS:
        monkeypatch.setitem(DEPTHS, arch, (1, 1, 1, 1))
    model = build_model(make_shapes_config(name))
    assert any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("name", ["dfine_n", "deim_dfine_s", "rf_detr_seg_nano"])
def test_written_toy_config_trains_its_backbone(name, tmp_path):
    (tmp_path / "toy.py").write_text(make_shapes_config(name).pretty_text)
    model = build_model(Config.fromfile(tmp_path / "toy.py")).train()
    torch.stack(list(compute_losses(model, make_batch()).values())).sum().backward()
    gradients = [parameter.grad for parameter in model.backbone.parameters()]
    assert sum(gradient is not None for gradient in gradients) > 0.8 * len(gradients)
