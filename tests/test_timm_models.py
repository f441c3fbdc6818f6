import timm
import timm.optim
import torch
from torch.testing import assert_close

import detr_plugins.timm_models  # noqa: F401
from detr_plugins.layers.activation_checkpointing import has_activation_checkpointing

from .support import golden


def test_create_model_builds_classifiers_and_feature_extractors(tmp_path):
    path = tmp_path / "dpt.pth"
    torch.save(golden.make_weights("dpt_tiny_cls"), path)
    model = timm.create_model(
        "dpt_tiny",
        pretrained=True,
        pretrained_cfg_overlay={"file": str(path)},
        drop_path_rate=0.1,
        global_pool=None,
    )
    logits = model.eval()(golden.make_images([(224, 224)] * 2).float())
    assert_close(logits.double(), golden.load_expected("dpt_tiny_cls")["logits"], atol=2e-4, rtol=0)
    assert timm.data.resolve_model_data_config(model)["crop_pct"] == 224 / 256
    assert len(timm.optim.create_optimizer_v2(model, "adamw", 1e-3, 0.05).param_groups) == 2

    extractor = timm.create_model("dpt_small", features_only=True, out_indices=(1, -1))
    feature_maps = extractor(torch.randn(1, 3, 64, 64))
    assert extractor.feature_info.channels() == [level.shape[1] for level in feature_maps]
    assert extractor.feature_info.reduction() == [8, 32]


def test_classifier_supports_global_pool_reset_classifier_and_grad_checkpointing():
    model = timm.create_model("dpt_tiny", num_classes=0, global_pool="avg").eval()
    images = torch.randn(1, 3, 32, 64)
    tokens = model.forward_features(images)
    assert_close(model(images), tokens[:, 1:].mean(1))
    model.reset_classifier(0, "")
    model.set_grad_checkpointing()
    assert has_activation_checkpointing(model)
    assert_close(model(images), tokens)
    model.set_grad_checkpointing(False)
    model.reset_classifier(7, global_pool="token")
    assert not has_activation_checkpointing(model)
    assert model(images).shape == (1, 7)
