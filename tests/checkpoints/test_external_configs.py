"""Settings that MMDetection and Hugging Face store with their weights take effect."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from detr_plugins.checkpoints.conversion import convert_model
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from detr_plugins.inference.predictor import Predictor
from detr_plugins.runtimes.torch_engine import as_batch
from tools.toys import make_tiny_config, make_tiny_mmdet_config

from ..support.models import build_model, build_tiny_model, perturb_weights
from ..support.runs import CLASSES


def test_mmdet_config_text_sets_the_positional_encoding_and_is_not_executed(shapes, tmp_path):
    mmdet_config = make_tiny_mmdet_config("dino")
    mmdet_config.test_dataloader.dataset.pipeline[1].scale = (96, 96)
    default_config, _ = convert_mmdet_config(mmdet_config)
    mmdet_config.model.positional_encoding.update(
        temperature=10000, offset=-0.5
    )  # "Improved" DINO.
    mmdet_model = build_model(mmdet_config)
    mmdet_model.init_weights()
    state_dict = {
        **perturb_weights(mmdet_model).state_dict(),
        "data_preprocessor.mean": mmdet_model.data_preprocessor.mean,
    }
    marker_path = tmp_path / "ran"
    meta = {
        "cfg": f"{mmdet_config.pretty_text}\nopen({str(marker_path)!r}, 'w')",
        "dataset_meta": {"CLASSES": CLASSES},
    }
    mmdet_path = tmp_path / "mmdet.pth"
    converted_path = tmp_path / "converted.pth"
    torch.save({"state_dict": state_dict, "meta": meta}, mmdet_path)
    assert convert_model(mmdet_path, mmdet_config, converted_path)[0].startswith("Wrote")

    image_path = shapes / "val/00001.png"
    expected = Predictor(mmdet_path, mmdet_config, threshold=0)(image_path)
    for weights, config in (
        (mmdet_path, default_config),
        (converted_path, None),
        (converted_path, default_config),
    ):
        actual = Predictor(weights, config, threshold=0)(image_path)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
        assert set(actual.names) <= set(CLASSES)
    assert not marker_path.exists()


def test_hf_preprocessor_config_sets_size_mean_and_std(tmp_path):
    state_dict = build_tiny_model("detr_r50").state_dict()
    safetensors.torch.save_file(state_dict, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    preprocessor_config = {
        "size": {"height": 60, "width": 90},
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    predictor = Predictor(tmp_path, make_tiny_config("detr_r50"))
    batch = as_batch([predictor.preprocess(np.full((200, 100, 3), 255, np.uint8))])
    inputs = predictor.detector.data_preprocessor(batch)["inputs"]
    assert_close(inputs, torch.full((1, 3, 60, 90), 2.0))
