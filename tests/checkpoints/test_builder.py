"""`load_detector` builds exactly the model that was saved, or raises."""

import argparse
from pathlib import Path

import pytest
import torch
from mmdet.apis import init_detector
from torch.testing import assert_close

from detr_plugins import load_detector
from detr_plugins.checkpoints import serialization
from detr_plugins.checkpoints.config_inference import identify_config
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration.configs import load_config
from detr_plugins.errors import InputError
from tools.toys import make_tiny_config

from ..support import golden
from ..support.checkpoints import save_weights
from ..support.dependencies import require_library
from ..support.models import build_model, build_tiny_model, perturb_weights
from ..support.runs import make_run_config


@pytest.mark.slow
def test_official_checkpoint_loads_without_a_config_and_gets_coco_names(tmp_path):
    weights = golden.make_weights("deformable_plain")
    state_dict = {key: tensor.float() for key, tensor in weights.items()}
    arguments = argparse.Namespace(dilation=False, resume=Path("x"))
    path = tmp_path / "w.pth"
    torch.save({"model": state_dict, "args": arguments}, path)
    model = load_detector(weights=path, device="cpu")
    assert not model.training
    assert model.bbox_head.classifiers[0].weight.equal(state_dict["class_embed.0.weight"])
    names = dict(zip(model.bbox_head.rows.tolist(), model.dataset_meta["classes"], strict=True))
    assert (names[1], names[13], names[90]) == ("person", "stop sign", "toothbrush")
    with pytest.raises(InputError, match="mostly does not fit"):
        load_detector("detr_r50", path)


def build_hf_model(variant):
    transformers = require_library("transformers")
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 10, "num_labels": 5}
    if variant == "panoptic":
        backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
        hf_config = transformers.DetrConfig(
            backbone_config=backbone, position_embedding_type="sine", **sizes
        )
        return transformers.DetrForSegmentation(hf_config)
    is_two_stage = variant == "two_stage"
    hf_config = transformers.DeformableDetrConfig(
        two_stage_num_proposals=10, two_stage=is_two_stage, with_box_refine=is_two_stage, **sizes
    )
    return transformers.DeformableDetrForObjectDetection(hf_config)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["one_stage", "two_stage", "panoptic"])
@torch.no_grad()
def test_hf_checkpoint_matches_transformers_outputs(variant, tmp_path):
    hf_model = build_hf_model(variant).eval()
    perturb_weights(hf_model, 0.01).save_pretrained(tmp_path)
    config = load_config(identify_config(read_checkpoint(tmp_path)))
    config.model.transformer.update(encoder_layers=1, decoder_layers=2)
    detector = load_detector(config, tmp_path, "cpu")
    images = torch.randn(1, 3, 96, 128)
    actual = detector(images, mode="tensor")
    expected = hf_model(pixel_values=images)
    assert_close(actual.logits[-1], expected.logits, atol=1e-5, rtol=0)
    assert_close(actual.boxes[-1], expected.pred_boxes, atol=1e-5, rtol=0)
    if variant == "panoptic":
        mask_logits = actual.main.masks.compute_logits(torch.arange(10)[None])
        assert_close(mask_logits, expected.pred_masks, atol=1e-5, rtol=1e-5)


def test_weights_of_another_variant_or_layout_are_rejected(tmp_path):
    path = save_weights(build_tiny_model("deformable_detr_r50_refine"), tmp_path / "w.pth")
    with pytest.raises(InputError, match="not for this config"):
        load_detector(make_tiny_config("deformable_detr_r50"), path)
    official_state = {"class_embed.weight": torch.zeros(4, 64)}
    with pytest.raises(ValueError, match="another project's layout"):
        build_tiny_model("detr_r50").load_state_dict(official_state, strict=False)


@pytest.mark.parametrize(
    "updates",
    [
        {"encoder_layers": 10**6},
        {"encoder_layers": 9999},
        {"hidden": 10**9},
        {"width": 8000},
        {"heads": "many"},
        {"format_version": "2.0"},
    ],
    ids=str,
)
def test_invalid_or_oversized_stored_config_is_rejected(updates, trained_model, tmp_path):
    content = torch.load(trained_model[0], weights_only=True)
    metadata = content["meta"]["detr_plugins"]
    section = metadata if "format_version" in updates else metadata["model"]["transformer"]
    section.update(updates)
    torch.save(content, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"w\.pth"):
        load_detector(weights=tmp_path / "w.pth")


@pytest.mark.parametrize("name", ["detr_r50", "dino_r50"])
@pytest.mark.parametrize("num_classes", [80, 91, 250])
def test_head_with_a_coco_logit_count_keeps_its_stored_classes(name, num_classes, shapes, tmp_path):
    config = make_run_config(name, shapes, tmp_path, **{"model.bbox_head.num_classes": num_classes})
    # The names of COCO's logits begin in the same way.
    class_names = ("background", "person", "bicycle", *map(str, range(num_classes - 3)))
    meta = {
        "detr_plugins": serialization.serialize_metadata(config),
        "dataset_meta": {"classes": class_names},
    }
    saved_model = perturb_weights(build_model(config))
    path = tmp_path / "w.pth"
    serialization.save_checkpoint({"meta": meta, "state_dict": saved_model.state_dict()}, path)
    config.model.bbox_head.num_classes = 80
    for model in (init_detector(config, str(path), device="cpu"), load_detector(config, path)):
        assert model.dataset_meta["classes"] == class_names
        assert model.bbox_head.rows.equal(saved_model.bbox_head.rows)
