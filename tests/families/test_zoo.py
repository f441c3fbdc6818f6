"""Finding the published weights of a config."""

import re

import pytest

from detr_plugins import load_detector
from detr_plugins.configuration.configs import load_config
from detr_plugins.errors import InputError
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from detr_plugins.families.zoo import get_published_sources, load_zoo
from tools.toys import MMDET_CONFIGS

from ..support.runs import make_child_config


@pytest.mark.parametrize(
    "name", ["dfine_s", "dfine_x", "rtdetr_v2_r34", "detr_r101_dc5", "deformable_detr_r50_refine"]
)
def test_child_config_gets_the_weights_of_its_base(name, tmp_path):
    config_text = (
        "model = dict(bbox_head=dict(num_classes=3), transformer=dict(num_queries=50, dropout=0.2))"
    )
    config = make_child_config(name, tmp_path, config_text)
    assert get_published_sources(config) == load_zoo()[name].sources


@pytest.mark.slow
def test_architecture_takes_precedence_over_based_on(tmp_path):
    wider_config = make_child_config("dfine_s", tmp_path, "model = dict(neck=dict(hidden=999))")
    assert get_published_sources(wider_config) == load_zoo()["dfine_s"].sources
    wider_config.pop("based_on")
    with pytest.raises(InputError, match="No COCO weights"):
        get_published_sources(wider_config)
    deeper_config = make_child_config(
        "detr_r50", tmp_path / "deeper", "model = dict(backbone=dict(depth=101))"
    )
    assert get_published_sources(deeper_config) == load_zoo()["detr_r101"].sources
    converted_config, _ = convert_mmdet_config(load_config(f"mmdet::{MMDET_CONFIGS['dino']}"))
    assert get_published_sources(converted_config) == load_zoo()["dino_r50"].sources
    with pytest.raises(InputError, match="weights of retinanet_dpt_small have no direct link"):
        get_published_sources(make_child_config("retinanet_dpt_small", tmp_path / "dpt"))


def test_error_for_weights_without_a_url_gives_the_download_page(run_command):
    with pytest.raises(InputError, match=r"Download them from https://drive\.google\.com"):
        load_detector("anchor_detr_r50", "coco")
    with pytest.raises(InputError, match="No COCO weights"):
        load_detector("dino_dpt_tiny", "coco")
    listing = run_command("models")
    assert re.search(r"^detr_r50 +box AP 42.0 +facebook/detr-resnet-50$", listing, re.M)


def test_deim_does_not_get_d_fine_weights():
    assert get_published_sources(load_config("dfine_s"))[-1].endswith("dfine_s_coco.pth")
    with pytest.raises(InputError, match="deim_dfine_s have no direct link"):
        get_published_sources(load_config("deim_dfine_s"))


def test_rf_detr_size_selects_its_published_weights():
    sources = get_published_sources(load_config("rf_detr_seg_large"))
    assert sources[0] == "Roboflow/rf-detr-seg-large"
    assert sources[1].endswith("/rf-detr-seg-l-ft.pth")
