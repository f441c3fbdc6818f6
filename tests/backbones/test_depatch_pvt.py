from functools import partial

import pytest
import torch
from mmdet.registry import MODELS
from torch.testing import assert_close

from detr_plugins import load_weights
from detr_plugins.backbones.classifier import DePatchPVTClassifier
from detr_plugins.backbones.depatch_pvt import DePatchPVT
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.errors import InputError

from ..support import golden
from ..support.models import count_parameters, get_gradients


def backpropagate_mean_square(feature_maps):
    sum(feature_map.square().mean() for feature_map in feature_maps).backward()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-4)])
@pytest.mark.parametrize("case", ["dpt_tiny_cls", "dpt_tiny_det"])
@torch.no_grad()
def test_outputs_match_golden_values(case, dtype, tolerance):
    is_classifier = case.endswith("cls")
    model = (DePatchPVTClassifier() if is_classifier else DePatchPVT()).to(dtype).eval()
    load_weights(model, Checkpoint(case, None, golden.make_weights(case), {}), exact=True)
    actual = {}

    def record_embedding(stage_number, depatch, inputs, output):
        actual[f"boxes{stage_number}"] = depatch.compute_boxes(*inputs).flatten(1, 2)
        actual[f"embed{stage_number}"] = output[0][..., ::8]

    backbone = model.backbone if is_classifier else model
    for stage_number, stage in enumerate(backbone.stages[1:], 2):
        stage.embedding.register_forward_hook(partial(record_embedding, stage_number))
    output = model(golden.make_images([(224 if is_classifier else 160, 224)] * 2).to(dtype))
    if is_classifier:
        actual["logits"] = output
    else:
        actual |= {f"out{number}": level[:, ::8] for number, level in enumerate(output, 1)}
    for name, expected in golden.load_expected(case).items():
        assert_close(actual[name].double(), expected, atol=tolerance, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("arch", "classifier_count", "backbone_count"),
    [
        ("tiny", 15_152_942, 14_638_406),
        ("small", 26_409_518, 25_894_982),
        ("medium", 46_131_758, 45_617_222),
    ],
)
def test_parameter_counts_match_official_models(arch, classifier_count, backbone_count):
    model = DePatchPVTClassifier(arch=arch)
    assert count_parameters(model) == classifier_count
    assert count_parameters(model.backbone) == backbone_count


@torch.no_grad()
def test_backbone_accepts_any_image_size_from_32_pixels():
    model = MODELS.build({"type": "DePatchPVT", "arch": "tiny"}).eval()
    for height, width in [(224, 224), (97, 131), (320, 192), (112, 448)]:
        feature_maps = model(torch.randn(1, 3, height, width))
        expected_shapes = [
            (channels, height // stride, width // stride)
            for channels, stride in [(64, 4), (128, 8), (320, 16), (512, 32)]
        ]
        assert [feature_map.shape[1:] for feature_map in feature_maps] == expected_shapes
    with pytest.raises(ValueError, match="at least 32"):
        model(torch.randn(1, 3, 31, 64))


def test_every_unfrozen_parameter_gets_a_gradient_when_stages_are_frozen_or_unused():
    model = DePatchPVT(out_indices=(1, 2), frozen_stages=1).train()
    backpropagate_mean_square(model(torch.randn(2, 3, 64, 64)))
    assert len(model.stages) == 3
    assert not model.stages[0].training
    expected = {name for name, _ in model.named_parameters() if not name.startswith("stages.0.")}
    assert set(get_gradients(model)) == expected


def test_activation_checkpointing_preserves_gradients():
    def compute_gradients(with_cp):
        torch.manual_seed(0)
        model = DePatchPVT(with_cp=with_cp, drop_path_rate=0.5).train()
        model(torch.randn(2, 3, 64, 64))[-1].square().mean().backward()
        return get_gradients(model)

    assert_close(compute_gradients(with_cp=True), compute_gradients(with_cp=False))


def write_pvt_checkpoint(path):
    """Write weights with the official PVT's keys: it has a convolution where DPT has a DePatch."""
    depatch_patterns = ".patch_embed.norm", "offset", "box_", "output_", "value_"
    state_dict = {
        key.replace(".patch_embed.proj", ".proj"): tensor.float()
        for key, tensor in golden.make_weights("dpt_tiny_det").items()
        if not any(pattern in key for pattern in depatch_patterns)
    }
    torch.save(state_dict, path)
    return path


@torch.no_grad()
def test_dpt_initialized_from_pvt_weights_matches_pvt_outputs(tmp_path):
    path = write_pvt_checkpoint(tmp_path / "pvt.pth")
    images = torch.randn(1, 3, 64, 96)
    pvt = DePatchPVT(depatch_stages=()).eval()
    dpt = DePatchPVT().eval()
    load_weights(pvt, path, exact=True)
    report = load_weights(dpt, path)
    assert {key.split(".")[3] for key in report.new} == {"locator", "geometry", "size_bias"}
    assert_close(dpt(images), pvt(images), atol=1e-3, rtol=0)


def test_init_cfg_loads_the_official_checkpoint_layout(tmp_path):
    state_dict = golden.make_weights("dpt_tiny_cls")
    torch.save({"model": state_dict}, tmp_path / "dpt.pth")
    model = DePatchPVT(init_cfg={"type": "Pretrained", "checkpoint": str(tmp_path / "dpt.pth")})
    model.init_weights()
    expected = state_dict["patch_embed2.offset_predictor.weight"].float()
    assert_close(model.stages[1].embedding.geometry.weight, expected)
    with pytest.raises(InputError, match="CASIA-IVA-Lab"):
        DePatchPVT(init_cfg={"type": "PublishedWeights", "checkpoint": None}).init_weights()


@pytest.mark.gpu
def test_gpu_gradients_match_cpu_gradients():
    model = DePatchPVT(drop_path_rate=0)
    images = torch.randn(2, 3, 97, 131)
    load_weights(model, Checkpoint("", None, golden.make_weights("dpt_tiny_det"), {}))

    def compute_flat_gradient(device):
        model.zero_grad()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            backpropagate_mean_square(model.to(device)(images.to(device)))
        return torch.cat([gradient.cpu().flatten() for gradient in get_gradients(model).values()])

    expected = compute_flat_gradient("cpu")
    actual = compute_flat_gradient("cuda")
    assert (actual - expected).norm() < 2e-3 * expected.norm()
