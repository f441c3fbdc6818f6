import timm
import torch

from detr_plugins.backbones.hgnet import HGNetV2

from ..support.models import perturb_weights
from .timm_parity import assert_matches_timm


@torch.no_grad()
def test_feature_maps_match_timm_with_its_weights():
    timm_model = perturb_weights(timm.create_model("hgnetv2_b0"))
    timm_model.stem.stem1.lab.bias.abs_()  # timm's stem pools negative values differently at the border.
    assert_matches_timm(HGNetV2("b0"), timm_model)
