"""Outputs, losses and gradients against MMDetection's own models, with the same weights."""

import pytest
import torch
from torch.testing import assert_close

from detr_plugins import load_weights
from detr_plugins.checkpoints.key_conversion import convert_detector_keys
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from tools.toys import MMDET_CONFIGS, make_tiny_mmdet_config

from ..support.models import build_model, compute_losses, get_gradients, make_batch, perturb_weights


def build_model_pair(name):
    """Return MMDetection's model and its converted equivalent, with the same weights."""
    mmdet_config = make_tiny_mmdet_config(name)
    mmdet_model = build_model(mmdet_config)
    mmdet_model.init_weights()
    config, unsupported_settings = convert_mmdet_config(mmdet_config)
    assert unsupported_settings == []
    model = build_model(config)
    state_dict = perturb_weights(mmdet_model).state_dict()
    load_weights(model, Checkpoint(name, None, state_dict, {}), exact=True)
    return mmdet_model.train(), model.train()


def patch_denoising_noise(monkeypatch, target_counts, class_count=3):
    """Give both models the same noise.

    MMDetection samples it per copy and target, and `DenoisingQueries` per image and slot.
    """
    slot_noise = torch.rand(len(target_counts), 200, 10)
    max_target_count = max(target_counts)
    copy_count = 2 * (100 // max_target_count)
    target_noise = torch.cat(
        [
            slot_noise[image, copy * max_target_count :][:target_count]
            for copy in range(copy_count)
            for image, target_count in enumerate(target_counts)
        ]
    )
    uniform_samples = iter([target_noise[:, 0], target_noise[:, 2:6].clone()])
    random_labels = (target_noise[target_noise[:, 0] < 0.25, 1] * class_count).long()
    integer_samples = iter([random_labels, (target_noise[:, 6:] >= 0.5).float()])
    monkeypatch.setattr(torch, "rand", lambda *_, **__: slot_noise)
    monkeypatch.setattr(torch, "rand_like", lambda *_, **__: next(uniform_samples))
    monkeypatch.setattr(torch, "randint_like", lambda *_, **__: next(integer_samples))


@pytest.mark.parametrize("name", MMDET_CONFIGS)
def test_losses_and_gradients_match_mmdet(name, monkeypatch):
    mmdet_model, model = build_model_pair(name)
    batch = make_batch(counts=(7, 2))
    if name == "dino":
        patch_denoising_noise(monkeypatch, (7, 2))
    mmdet_losses = compute_losses(mmdet_model, batch)
    losses = compute_losses(model, batch)
    expected_losses = {key: mmdet_losses[key] for key in ("loss_cls", "loss_bbox", "loss_iou")}
    for key, pattern in (("loss_encoder", "enc_"), ("loss_denoising", "dn_")):
        expected_losses[key] = sum(loss for term, loss in mmdet_losses.items() if pattern in term)
    for key, expected in expected_losses.items():
        assert float(losses.get(key, 0)) == pytest.approx(float(expected), rel=2e-5), key
    total_loss = sum(losses.values())
    expected_total_loss = sum(mmdet_losses.values())
    assert total_loss.item() == pytest.approx(expected_total_loss.item(), rel=2e-5)

    expected_total_loss.backward()
    total_loss.backward()
    expected_gradients = convert_detector_keys(get_gradients(mmdet_model))
    gradients = get_gradients(model)
    assert set(gradients) == set(expected_gradients)
    max_norm = max(gradient.norm() for gradient in expected_gradients.values())
    for key, expected in expected_gradients.items():
        if not (
            key.startswith("neck") and key.endswith("conv.bias")
        ):  # MMDetection's neck has none.
            assert (gradients[key] - expected).norm() <= 2e-3 * expected.norm() + 1e-6 * max_norm, (
                key
            )


@pytest.mark.parametrize("name", MMDET_CONFIGS)
@torch.no_grad()
def test_detections_match_mmdet(name):
    batch = make_batch([(96, 131)], [0])
    mmdet_model, model = build_model_pair(name)
    expected = mmdet_model.eval().test_step(batch)[0].pred_instances
    actual = model.eval().test_step(batch)[0].pred_instances
    assert_close(actual.scores, expected.scores, atol=1e-5, rtol=0)
    # MMDetection clips its boxes to the image.
    clipped_boxes = actual.bboxes.clamp(min=0).minimum(torch.tensor([131, 96] * 2))
    distances = torch.cdist(clipped_boxes, expected.bboxes, p=1)
    distances += actual.labels[:, None] != expected.labels
    assert distances.amin(1).max() < 5e-3


def test_conversion_lists_unsupported_settings():
    config = make_tiny_mmdet_config("dino")
    config.merge_from_dict(
        {
            "model.bbox_head.loss_cls.type": "QualityFocalLoss",
            "model.decoder.layer_cfg.ffn_cfg.feedforward_channels": 99,
            "model.dn_cfg.group_cfg.dynamic": False,
        }
    )
    _, unsupported_settings = convert_mmdet_config(config)
    assert sorted(unsupported_settings) == [
        "model.bbox_head.loss_cls.type = 'QualityFocalLoss'",
        "model.decoder.layer_cfg.ffn_cfg.feedforward_channels = 99",
        "model.dn_cfg.group_cfg.dynamic = False",
    ]
