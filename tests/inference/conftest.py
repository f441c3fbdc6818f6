import pytest
from mmengine.registry import init_default_scope

from detr_plugins import Predictor

from ..support.runs import save_untrained_checkpoint


@pytest.fixture(scope="session")
def untrained_weights(tmp_path_factory):
    return save_untrained_checkpoint("deformable_detr_r50", tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="session")
def mask_weights(tmp_path_factory):
    init_default_scope("mmdet")
    return save_untrained_checkpoint("mask_dino_r50", tmp_path_factory.mktemp("masks"))


@pytest.fixture
def panoptic_predictor(tmp_path):
    """A panoptic model that assigns every pixel to class 1, 'triangle'."""
    predictor = Predictor(save_untrained_checkpoint("detr_r50_panoptic", tmp_path), threshold=0)
    predictor.detector.test_cfg["mask_threshold"] = 0
    predictor.detector.bbox_head.classifiers[0].bias.data[1] = 9
    return predictor
