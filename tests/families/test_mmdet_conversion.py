"""A converted config initializes as MMDetection's model does."""

import pytest
import torch
from torch.testing import assert_close

from detr_plugins.configuration.configs import uses_set_prediction_detector
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from tools.toys import MMDET_CONFIGS, make_tiny_mmdet_config

from ..support.models import build_model, make_batch


@torch.no_grad()
def compute_initial_statistics(config):
    """Return each layer's mean box size, and the mean logit, over three seeds."""
    box_sizes = []
    mean_logits = []
    for seed in range(3):
        model = build_model(config, seed)
        model.init_weights()
        model.eval()
        outputs = model(**model.data_preprocessor(make_batch([(128, 128)], [1])), mode="tensor")
        if uses_set_prediction_detector(config):
            outputs = (outputs.logits, outputs.boxes)
        logits, boxes = outputs[:2]
        box_sizes.append(boxes[..., 2:].mean((1, 2, 3)))
        mean_logits.append(logits.mean())
    return torch.stack(box_sizes).mean(0), torch.stack(mean_logits).mean()


@pytest.mark.parametrize("name", MMDET_CONFIGS)
def test_initial_box_sizes_and_logits_match_mmdet(name):
    mmdet_config = make_tiny_mmdet_config(name)
    mmdet_config.model.num_queries = 100
    converted_config, _ = convert_mmdet_config(mmdet_config)
    expected_sizes, expected_logit = compute_initial_statistics(mmdet_config)
    actual_sizes, actual_logit = compute_initial_statistics(converted_config)
    assert_close(actual_sizes, expected_sizes, atol=0.05, rtol=0)
    assert_close(actual_logit, expected_logit, atol=0.6, rtol=0)
