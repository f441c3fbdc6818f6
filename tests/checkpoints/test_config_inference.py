"""Identifying the config of weights that store none."""

import pytest
import torch

from detr_plugins.checkpoints.config_inference import identify_config
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.errors import InputError
from detr_plugins.families.family_spec import StoredSettings

from ..support import golden
from ..support.models import build_model


@pytest.mark.parametrize(
    ("case", "expected_name"),
    [
        ("detr_r50", "detr_r50"),
        ("detr_r50_dc5", "detr_r50_dc5"),
        ("detr_r50_panoptic", "detr_r50_panoptic"),
        ("deformable_plain", "deformable_detr_r50"),
        ("deformable_refine", "deformable_detr_r50_refine"),
        ("deformable_two_stage", "deformable_detr_r50_two_stage"),
        ("deformable_single_scale", "deformable_detr_r50_single_scale"),
        ("anchor_detr_r50", "anchor_detr_r50"),
        ("dn_detr_r50", "dn_detr_r50"),
    ],
)
def test_official_keys_identify_the_config(case, expected_name):
    settings = StoredSettings(dilation="dc5" in case)
    checkpoint = Checkpoint(case, None, golden.make_weights(case), {}, settings)
    assert identify_config(checkpoint) == expected_name


@pytest.mark.parametrize(
    "name",
    [
        "dab_detr_r50",
        "dino_r50",
        "detr_r101_dc5",
        "detr_r101_panoptic",
        "detr_dpt_small",
        "deformable_detr_dpt_tiny",
        "dino_dpt_tiny",
        "anchor_detr_r50_dc5",
        "deformable_detr_r50_single_scale_dc5",
    ],
)
def test_native_keys_identify_the_config(name):
    config = load_config(name)
    config.model = strip_weight_initialization(config.model)
    with torch.device("meta"):
        state_dict = {
            key: torch.zeros(tensor.shape[:1], device="cpu")
            for key, tensor in build_model(config).state_dict().items()
        }
    settings = StoredSettings(dilation="dc5" in name)
    assert identify_config(Checkpoint(name, None, state_dict, {}, settings)) == name


def test_single_scale_resnet_with_unknown_dilation_requires_a_config():
    with pytest.raises(InputError, match="DC5"):
        identify_config(Checkpoint("file", None, golden.make_weights("detr_r50"), {}))
