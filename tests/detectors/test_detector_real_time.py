"""RT-DETRv2 and D-FINE against transformers, whose saved model directories they load."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
from torch.testing import assert_close

from detr_plugins import Predictor, load_detector, train
from detr_plugins.acceleration.rewrites.compute_model import ComputeModel
from detr_plugins.checkpoints import reading
from detr_plugins.checkpoints.key_conversion import convert_detector_keys
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.detectors.samples import pack_targets
from detr_plugins.errors import InputError
from detr_plugins.heads.coco_categories import COCO_CLASS_NAMES

from ..support.dependencies import require_library
from ..support.hf_models import assert_same_outputs, make_random_images, save_random_hf_model
from ..support.models import (
    build_model,
    build_tiny_model,
    count_parameters,
    get_gradients,
    make_batch,
    perturb_weights,
)

transformers = require_library("transformers")
from tools.hf_models import SIZES  # noqa: E402

PARAMETER_COUNTS = {
    "rtdetr_v2_r18": 20_184_464,
    "rtdetr_v2_r34": 31_441_668,
    "rtdetr_v2_r50": 42_944_620,
    "rtdetr_v2_r101": 76_661_740,
    "dfine_n": 3_782_693,
    "dfine_s": 10_321_877,
    "dfine_m": 19_590_064,
    "dfine_l": 31_289_848,
    "dfine_x": 62_715_480,
}
NONSTANDARD_SETTINGS = {
    "encoder_hidden_dim": 96,
    "encoder_ffn_dim": 40,
    "encoder_attention_heads": 3,
    "encoder_layers": 2,
    "encode_proj_layers": [1, 2],
    "encoder_activation_function": "relu",
    "activation_function": "relu",
    "positional_encoding_temperature": 50,
    "d_model": 64,
    "decoder_in_channels": [96] * 3,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 56,
    "decoder_layers": 2,
    "decoder_activation_function": "gelu",
    "num_queries": 17,
    "num_labels": 5,
    "num_feature_levels": 4,
    "feat_strides": [8, 16, 32],
}


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_parameter_counts_match_official_models(name):
    config = load_config(name)
    config.model = strip_weight_initialization(config.model)
    with torch.device("meta"):
        assert count_parameters(build_model(config)) == PARAMETER_COUNTS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_outputs_match_transformers(name, tmp_path):
    hf_model = save_random_hf_model(tmp_path, name)
    assert_same_outputs(load_detector(name, tmp_path), hf_model, make_random_images(320, 224))
    assert_same_outputs(load_detector(weights=tmp_path), hf_model, make_random_images(224, 320))


@pytest.mark.parametrize(
    ("name", "backbone_overrides", "overrides"),
    [
        (
            "rtdetr_v2_r18",
            {"depths": [1, 2, 1, 1], "embedding_size": 16, "hidden_sizes": [16, 32, 64, 128]},
            {"encoder_in_channels": [32, 64, 128], "decoder_n_levels": 4, "decoder_n_points": 2},
        ),
        (
            "dfine_s",
            {"stage_num_blocks": [1, 2, 1, 1], "use_learnable_affine_block": False},
            {"decoder_n_points": [1, 5, 2, 3], "max_num_bins": 16, "lqe_layers": 3},
        ),
    ],
)
def test_nonstandard_architecture_is_read_from_hf_config(
    name, backbone_overrides, overrides, tmp_path
):
    overrides = NONSTANDARD_SETTINGS | overrides
    hf_model = save_random_hf_model(tmp_path, name, backbone_overrides, **overrides)
    assert_same_outputs(load_detector(weights=tmp_path), hf_model, make_random_images(128, 192))


@pytest.mark.slow
def test_rt_detr_v1_outputs_match_transformers(tmp_path):
    v2_model = save_random_hf_model(tmp_path, "rtdetr_v2_r18")
    config = transformers.RTDetrConfig(**{**v2_model.config.to_dict(), "model_type": "rt_detr"})
    v1_model = transformers.RTDetrForObjectDetection(config).double().eval()
    assert not v1_model.load_state_dict(v2_model.state_dict(), strict=False).missing_keys
    v1_model.save_pretrained(tmp_path)
    assert_same_outputs(load_detector(weights=tmp_path), v1_model, make_random_images(160, 160))


@pytest.mark.slow
def test_coco_weights_fine_tune_with_official_learning_rate_and_support_explain(
    shapes, tmp_path, monkeypatch, run_command
):
    save_random_hf_model(tmp_path / "hub", "dfine_n")
    requested_names = []
    locate = reading.resolve_weights_path

    def locate_in_mock_hub(name):
        requested_names.append(name)
        return locate(name if name.startswith(str(tmp_path)) else str(tmp_path / "hub"))

    monkeypatch.setattr(reading, "resolve_weights_path", locate_in_mock_hub)
    run = train("dfine_n", shapes, "coco", work_dir=tmp_path / "run", epochs=1, size=128)
    assert requested_names[0] == "ustc-community/dfine-nano-coco"
    config = load_config(run.folder / "dfine_n.py")
    assert config.optim_wrapper.optimizer.lr == pytest.approx(8e-4 * 8 / 128)
    scheduler_types = [scheduler.type for scheduler in config.param_scheduler]
    assert scheduler_types == ["LinearLR", "CosineAnnealingLR"]  # A short run warms up.
    prepared_image = Predictor(run.weights).preprocess(np.zeros((50, 90, 3), np.uint8))
    assert prepared_image.pixels.shape == (3, 128, 128)
    image_path = shapes / "val/00001.png"
    run_command("explain", image_path, "--weights", run.weights, "--out", tmp_path / "plots")
    assert list((tmp_path / "plots").iterdir())


def test_class_names_and_preprocessing_are_read_from_the_hf_directory(tmp_path):
    synonyms = {"couch": "sofa", "tv": "tvmonitor"}
    class_names = [synonyms.get(name, name) for name in COCO_CLASS_NAMES[80]]
    hf_model = save_random_hf_model(tmp_path, "dfine_n", id2label=dict(enumerate(class_names)))
    processor = transformers.RTDetrImageProcessorPil(size={"height": 256, "width": 320})
    processor.save_pretrained(tmp_path)
    noise = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    image = PIL.Image.fromarray(noise).resize((450, 300))
    with torch.no_grad():
        hf_outputs = hf_model.float()(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(hf_outputs, 0, [(300, 450)])
    predictor = Predictor(tmp_path, threshold=0, precision="fp32")
    actual = predictor(image)
    assert predictor.classes == COCO_CLASS_NAMES[80]
    assert_close(torch.from_numpy(actual.scores), expected["scores"], atol=1e-4, rtol=0)
    distances = torch.cdist(torch.from_numpy(actual.boxes), expected["boxes"], p=torch.inf)
    assert distances.amin(1).quantile(0.9) < 0.05

    config_path = tmp_path / "config.json"
    hf_config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps({**hf_config, "decoder_method": "discrete"}))
    with pytest.raises(InputError, match="decoder_method='discrete'"):
        load_detector(weights=tmp_path)
    config_path.unlink()
    with pytest.raises(InputError, match="Give its config"):
        load_detector(weights=tmp_path / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rtdetr_v2_r18", "rtdetr_v2_r50"])
def test_losses_and_gradients_match_transformers(name, tmp_path, monkeypatch):
    hf_overrides = {"num_denoising": 8, "label_noise_ratio": 0.0, "num_queries": 40}
    hf_model = save_random_hf_model(tmp_path, name, **hf_overrides).train()
    config = load_config(name)
    config.model.transformer.refinement.look_forward_twice = False  # transformers lacks it.
    config.model.transformer.num_queries = 40
    config.model.denoising.update(budget=8, label_noise=0.0)
    model = load_detector(config, tmp_path).double().train().requires_grad_()
    samples = make_batch([(128, 128)] * 2, (3, 2), classes=80)["data_samples"]
    for sample in samples:
        sample.gt_instances.bboxes = sample.gt_instances.bboxes.double()
    targets = pack_targets(samples)
    hf_targets = [
        {"class_labels": labels[valid], "boxes": boxes[valid]}
        for labels, boxes, valid in zip(targets.labels, targets.boxes, targets.valid, strict=True)
    ]
    images = make_random_images(128, 128)
    # The same noise for both models: every coordinate increases by three quarters of its range.
    monkeypatch.setattr(torch, "rand_like", lambda like, **_: torch.full_like(like, 0.75))
    monkeypatch.setattr(torch, "randint_like", lambda like, *_, **__: torch.ones_like(like))
    monkeypatch.setattr(torch, "rand", lambda *shape, **kwargs: torch.full(shape, 0.75, **kwargs))

    expected = hf_model(images, labels=hf_targets)
    losses = model(images, samples, mode="loss")
    hf_keys = {"loss_cls": "loss_vfl", "loss_bbox": "loss_bbox", "loss_iou": "loss_giou"}
    for key, hf_key in hf_keys.items():
        assert losses[key].item() == pytest.approx(expected.loss_dict[hf_key].item(), 1e-5)
    total_loss = sum(losses.values())
    assert total_loss.item() == pytest.approx(expected.loss.item(), 1e-5)

    total_loss.backward()
    expected.loss.backward()
    expected_gradients = convert_detector_keys(get_gradients(hf_model))
    gradients = get_gradients(model)
    common_keys = [key for key in gradients if key in expected_gradients]
    assert len(common_keys) > 0.75 * len(gradients)  # transformers' frozen norms have no gradients.
    tolerance = 1e-5 * max(expected_gradients[key].abs().max() for key in common_keys)
    for key in common_keys:
        assert_close(gradients[key], expected_gradients[key], atol=tolerance, rtol=1e-4, msg=key)


@pytest.mark.parametrize("name", ["rtdetr_v2_r18", "dfine_s"])
@torch.no_grad()
def test_compute_model_fuses_norms_and_repvgg_blocks_and_reloads_weights(name):
    model = build_tiny_model(name).eval()
    images = make_random_images(96, 96).float()
    compute_model = ComputeModel(model, torch.float32)
    called_types = set()
    for module in compute_model.model.modules():
        module.register_forward_hook(lambda module, *_: called_types.add(type(module).__name__))
    for _ in range(2):
        actual = compute_model.model.extract_feat(images)
        assert_close(actual, model.extract_feat(images), atol=1e-5, rtol=1e-4)
        perturb_weights(model)
        compute_model.reload_weights()
    assert {"MergedConv", "PrepackedConv"} & called_types
    assert not {"BatchNorm2d", "RepVggBlock"} & called_types
