import pytest
import timm

from detr_plugins.backbones.resnet_d import ResNetD

from ..support.models import perturb_weights
from .timm_parity import assert_matches_timm


@pytest.mark.parametrize("depth", [50, 18])
def test_feature_maps_match_timm_with_its_weights(depth):
    timm_model = perturb_weights(timm.create_model(f"resnet{depth}d"))
    assert_matches_timm(ResNetD(depth, out_indices=(1, 2, 3)), timm_model)
