"""RF-DETR's checkpoints, compared with transformers, whose files have the official keys."""

import math
from argparse import Namespace
from copy import deepcopy
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from mmdet.apis import init_detector
from torch.testing import assert_close

from detr_plugins import load_detector, load_weights, train
from detr_plugins.backbones.windowed_vit import WindowedViT
from detr_plugins.checkpoints import reading
from detr_plugins.checkpoints.builder import get_model_metadata
from detr_plugins.checkpoints.conversion import convert_model
from detr_plugins.configuration.configs import load_config
from detr_plugins.errors import InputError
from detr_plugins.heads.coco_categories import COCO_CLASS_NAMES
from tools.toys import make_tiny_config

from ..support.dependencies import require_library
from ..support.models import perturb_weights
from ..support.runs import make_child_config

transformers = require_library("transformers")

VIT_SIZES = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 6}
MODEL_CONFIG = {"num_windows": 2, "resolution": 96, "out_feature_indexes": [1, 3]}
CLASS_NAMES = ["cat", "dog"]


def save_hf_model(directory, has_masks=False, num_windows=2, **overrides):
    torch.manual_seed(0)
    backbone = transformers.RfDetrDinov2Config(
        **VIT_SIZES, patch_size=12, image_size=96, num_windows=num_windows, out_indices=[1, 3]
    )
    settings = {"decoder_layers": 2, "num_queries": 9, "group_detr": 2, "decoder_n_points": 2}
    settings |= {"layer_norm_eps": 1e-6, "num_labels": 3, **overrides}
    config = transformers.RfDetrConfig(backbone_config=backbone, **settings)
    model_type = "RfDetrForInstanceSegmentation" if has_masks else "RfDetrForObjectDetection"
    model = perturb_weights(getattr(transformers, model_type)(config), 0.1)
    model.save_pretrained(directory)
    return model.eval()


@pytest.fixture(scope="module")
def hf_reference(tmp_path_factory):
    """A transformers model, and its state dict with the official keys."""
    directory = tmp_path_factory.mktemp("rf_detr")
    return save_hf_model(directory), safetensors.torch.load_file(directory / "model.safetensors")


def make_images():
    return torch.randn(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_same_outputs(detector, model, images=None):
    images = make_images() if images is None else images
    actual = detector(images, None, mode="tensor")
    expected = model(images)
    assert expected.logits.std(1).min() > 1e-2
    assert_close(actual.logits[-1], expected.logits, atol=1e-3, rtol=1e-3)
    assert_close(actual.boxes[-1], expected.pred_boxes, atol=1e-3, rtol=1e-3)
    return actual, expected


@pytest.mark.parametrize("has_masks", [False, True])
def test_hf_directory_with_custom_sizes_loads_without_a_config(has_masks, tmp_path):
    sizes = {"decoder_ffn_dim": 40, "decoder_cross_attention_heads": 4, "decoder_n_points": 3}
    class_names = [*CLASS_NAMES, "bird"]
    model = save_hf_model(tmp_path, has_masks, id2label=dict(enumerate(class_names)), **sizes)
    detector = load_detector(weights=tmp_path)
    actual, expected = assert_same_outputs(detector, model)
    metadata = get_model_metadata(detector)
    assert metadata.classes == class_names
    assert metadata.preparation[0]["scale"] == (96, 96)
    if has_masks:
        mask_logits = actual.main.masks.compute_logits(torch.arange(9)[None])
        tolerance = 1e-3 * float(expected.pred_masks.std())
        assert_close(mask_logits, expected.pred_masks, atol=tolerance, rtol=1e-3)


def save_package_file(directory, model_state, class_names=CLASS_NAMES, **entries):
    """Write a checkpoint with the keys of rfdetr 1.14.0. An entry of None is omitted."""
    content = {
        "model": model_state,
        "args": {"class_names": class_names},
        "model_config": MODEL_CONFIG,
    }
    content |= {"rfdetr_version": "1.14.0", **entries}
    path = directory / "w.pth"
    torch.save({key: value for key, value in content.items() if value is not None}, path)
    return path


@pytest.mark.parametrize(
    "entries",
    [
        *({"rfdetr_version": version} for version in ("1.9.1", "1.9.2", "1.11.2", "1.14.0", None)),
        {
            "args": SimpleNamespace(class_names=CLASS_NAMES, **MODEL_CONFIG),
            "model_config": None,
            "rfdetr_version": None,
        },
    ],
    ids=["1.9.1", "1.9.2", "1.11.2", "1.14.0", "1.6", "export_for_roboflow"],
)
def test_fine_tuned_file_keeps_its_spare_logit(entries, hf_reference, tmp_path):
    model, state_dict = hf_reference
    detector = load_detector(weights=save_package_file(tmp_path, state_dict, **entries))
    assert list(detector.dataset_meta["classes"]) == CLASS_NAMES
    assert detector.bbox_head.rows.tolist() == [0, 1]
    assert_same_outputs(detector, model)


def test_spare_logit_decides_proposals_in_the_reference_model(hf_reference):
    """Without this property, the other tests would pass if the logit were dropped."""
    model = deepcopy(hf_reference[0])
    with torch.no_grad():
        model.model.enc_out_class_embed[0].bias[2] = -1e4
        assert (
            model(make_images()).pred_boxes - hf_reference[0](make_images()).pred_boxes
        ).abs().max() > 0.05


@pytest.mark.parametrize("prefix", ["model.", "model._orig_mod."])
def test_lightning_checkpoint_loads(prefix, hf_reference, tmp_path):
    model, state_dict = hf_reference
    prefixed_state = {prefix + key: tensor for key, tensor in state_dict.items()}
    path = save_package_file(tmp_path, None, state_dict=prefixed_state)
    assert_same_outputs(load_detector(weights=path), model)


@pytest.mark.parametrize(
    ("stored_names", "class_indices"),
    [(["", "cat"], [1]), (["cat", "", "dog"], [0, 2]), (["", "", "cat"], [2]), (["cat"], [0])],
    ids=str,
)
@torch.no_grad()
def test_logits_without_a_name_give_no_detections(
    stored_names, class_indices, hf_reference, tmp_path
):
    model, state_dict = hf_reference
    detector = load_detector(weights=save_package_file(tmp_path, state_dict, stored_names))
    assert list(detector.dataset_meta["classes"]) == [
        stored_names[index] for index in class_indices
    ]
    reference = model(make_images())
    scores, indices = (
        reference.logits[0][:, class_indices].sigmoid().flatten().sort(descending=True)
    )
    detections, _ = detector.detect(make_images(), None)
    assert_close(detections.scores[0], scores, atol=1e-4, rtol=0)
    assert detections.labels[0].equal(indices % len(class_indices))
    assert detections.queries[0].equal(indices // len(class_indices))


def test_spare_logit_survives_conversion_on_every_code_path(hf_reference, tmp_path):
    model, state_dict = hf_reference
    path = save_package_file(tmp_path, state_dict)
    converted_path = tmp_path / "converted.pth"
    convert_model(path, None, converted_path)
    config = load_config("rf_detr_nano")
    architecture = reading.read_checkpoint(path).settings.architecture
    config.merge_from_dict({f"model.{key}": value for key, value in architecture.items()})
    for detector in (
        load_detector(config, path),
        load_detector(weights=converted_path),
        init_detector(config, str(converted_path), device="cpu", palette="random"),
    ):
        assert list(detector.dataset_meta["classes"]) == CLASS_NAMES
        assert_same_outputs(detector, model)


@pytest.mark.parametrize(("height", "width"), [(72, 96), (120, 48)])
def test_non_square_resolution_loads(height, width, tmp_path):
    """transformers has only square position embeddings, and scrambles non-square inputs of several windows."""
    model = save_hf_model(tmp_path, num_windows=1)
    grid = (height // 12, width // 12)
    position_embedding = torch.randn(1, 1 + math.prod(grid), VIT_SIZES["hidden_size"])
    (embeddings,) = [
        module for module in model.modules() if hasattr(module, "interpolate_pos_encoding")
    ]
    embeddings.interpolate_pos_encoding = lambda *_: position_embedding
    state_dict = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state_dict["backbone.0.encoder.encoder.embeddings.position_embeddings"] = position_embedding
    sizes = {"num_windows": 1, "resolution": (height, width), "positional_encoding_size": grid}
    path = save_package_file(tmp_path, state_dict, model_config=MODEL_CONFIG | sizes)
    detector = load_detector(weights=path)
    assert_same_outputs(detector, model, torch.randn(1, 3, height, width))
    assert get_model_metadata(detector).preparation[0]["scale"] == (width, height)


def test_decoder_sizes_are_read_from_the_file(tmp_path):
    sizes = {"d_model": 64, "decoder_ffn_dim": 40, "decoder_n_points": 3}
    heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 4}
    model = save_hf_model(tmp_path, **sizes, **heads)
    state_dict = safetensors.torch.load_file(tmp_path / "model.safetensors")
    stored_sizes = {"sa_nheads": 2, "ca_nheads": 4, "dec_n_points": 3, "num_select": 5}
    path = save_package_file(tmp_path, state_dict, model_config=MODEL_CONFIG | stored_sizes)
    detector = load_detector(weights=path)
    assert_same_outputs(detector, model)
    assert detector.detect(make_images(), None)[0].scores.shape == (1, 5)


@pytest.mark.parametrize(("model_name", "windows"), [("RFDETRNano", 2), ("RFDETRSegNano", 1)])
def test_file_without_model_config_takes_its_variants_windows(
    model_name, windows, hf_reference, tmp_path
):
    path = save_package_file(tmp_path, hf_reference[1], model_config=None, model_name=model_name)
    settings = reading.read_checkpoint(path).settings
    assert settings.architecture["backbone.windows"] == windows
    assert settings.preprocessing[0]["scale"] == (96, 96)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            {"model_config": MODEL_CONFIG | {"lite_refpoint_refine": False}},
            "lite_refpoint_refine=False",
        ),
        (
            {"model_config": MODEL_CONFIG | {"positional_encoding_size": (3, 5)}},
            "invalid model metadata",
        ),
        (
            {"args": {"class_names": CLASS_NAMES, "dataset_file": "coco"}},
            "does not specify the class",
        ),
        ({"class_names": ["", ""]}, "does not specify the class"),
        ({"class_names": list("abcd")}, "does not specify the class"),
    ],
)
def test_unsupported_or_ambiguous_file_is_rejected(entries, message, hf_reference, tmp_path):
    with pytest.raises(InputError, match=message):
        load_detector(weights=save_package_file(tmp_path, hf_reference[1], **entries))


def test_namespace_checkpoint_requires_a_name_for_each_logit(hf_reference, tmp_path):
    model, state_dict = hf_reference
    path = tmp_path / "w.pth"
    torch.save(
        {"model": state_dict, "args": Namespace(class_names=CLASS_NAMES, **MODEL_CONFIG)}, path
    )
    with pytest.raises(InputError, match=r"3 logits.*\['unused', 'cat', 'dog'\] or"):
        load_detector(weights=path)
    config = make_child_config("rf_detr_nano", tmp_path, "classes = ['unused', 'cat', 'dog']")
    sizes = reading.read_checkpoint(path).settings.architecture
    config.merge_from_dict({f"model.{key}": value for key, value in sizes.items()})
    detector = load_detector(config, path)
    assert detector.dataset_meta["classes"] == ("unused", "cat", "dog")
    assert_same_outputs(detector, model)

    torch.save(
        {"model": state_dict, "args": Namespace(class_names=["a", "b", "c"], **MODEL_CONFIG)}, path
    )
    assert load_detector(weights=path).dataset_meta["classes"] == ("a", "b", "c")
    torch.save({"model": state_dict}, path)
    with pytest.raises(InputError, match="no built-in size"):
        load_detector(weights=path)


def test_91_logits_without_names_get_coco_classes(tmp_path):
    save_hf_model(tmp_path, num_labels=91)
    state_dict = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.save({"model": state_dict, "args": Namespace(**MODEL_CONFIG)}, tmp_path / "w.pth")
    detector = load_detector(weights=tmp_path / "w.pth")
    assert list(detector.dataset_meta["classes"]) == COCO_CLASS_NAMES[80]
    assert detector.bbox_head.rows[[0, 11]].tolist() == [1, 13]


@pytest.mark.slow
def test_fine_tuning_rounds_the_size_and_keeps_a_known_class(
    hf_reference, shapes, tmp_path, capsys
):
    path = save_package_file(tmp_path, hf_reference[1], ["disc", "dog"], rfdetr_version="1.13.0")
    run = train(None, shapes, path, work_dir=tmp_path / "run", epochs=1, size=70)
    assert "The size is rounded to 72" in capsys.readouterr().out
    detector = load_detector(weights=run.weights)
    assert get_model_metadata(detector).preparation[0]["scale"] == (72, 72)
    report = load_weights(detector, path, detector.dataset_meta["classes"])
    assert "2 classes became 3, of which 1 kept" in str(report)


@torch.no_grad()
def test_dinov2_weights_match_transformers_and_adapt_to_another_patch_size(tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**VIT_SIZES, patch_size=14, image_size=70)
    model = perturb_weights(transformers.Dinov2Model(config)).eval()
    model.save_pretrained(tmp_path)
    images = F.interpolate(torch.randn(1, 3, 6, 6), 70, mode="bicubic")
    expected = model(images).last_hidden_state[:, 1:]

    def compute_tokens(patch_size):
        vit = WindowedViT(patch_size, 1, 5, 48, 4, 6, out_indices=[3])
        assert not load_weights(vit, tmp_path).new
        resized_images = F.interpolate(images, 5 * patch_size, mode="bicubic", antialias=True)
        return vit(resized_images)[0].flatten(2).mT

    assert_close(compute_tokens(14), expected, atol=1e-4, rtol=1e-4)
    assert F.cosine_similarity(compute_tokens(16), expected, -1).min() > 0.99
    larger_backbone = load_detector(make_tiny_config("rf_detr_nano")).backbone
    with pytest.raises(InputError, match="mostly does not fit"):
        load_weights(larger_backbone, tmp_path)
