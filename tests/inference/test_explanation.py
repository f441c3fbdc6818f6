"""`explain`, and the command that plots its result."""

from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch

from detr_plugins import Predictor, explain, load_detector

from ..support.runs import save_untrained_checkpoint

# The models resize it to 40×96, a third of its size.
IMAGE = np.random.default_rng(0).integers(256, size=(120, 288, 3), dtype=np.uint8)


def test_sampling_points_are_in_original_pixels(tmp_path):
    # This model pads the image to 64×96.
    model = load_detector(weights=save_untrained_checkpoint("deformable_detr_dpt_tiny", tmp_path))
    offset_layer = model.transformer.decoder[-1].cross_attention.branch.sampling_offsets
    anchor_layer = model.transformer.queries.reference_points
    with torch.no_grad():
        for layer in (offset_layer, anchor_layer):
            layer.weight.zero_()
        offset_layer.bias.fill_(1)
        anchor_layer.bias.copy_(torch.tensor([0.25, 0.5]).logit())
    explanation = explain(model, IMAGE, threshold=0, most=2)
    assert explanation.points.shape == (2, 8, 4, 4, 2)
    np.testing.assert_allclose(explanation.references, [[72, 60]] * 2, atol=1e-3)
    # An offset of 1 at stride 8 is 24 original pixels.
    expected_points = np.broadcast_to([72 + 24, 60 + 24], (2, 8, 4, 2))
    np.testing.assert_allclose(explanation.points[:, :, 0], expected_points, atol=1e-3)
    np.testing.assert_allclose(explanation.weights.sum((2, 3)), 1, atol=1e-5)


def test_zero_offsets_give_a_regular_grid_of_patches(tmp_path):
    model = load_detector(weights=save_untrained_checkpoint("detr_dpt_small", tmp_path))
    for stage in model.backbone.stages[1:]:
        stage.embedding.geometry.weight.data.zero_()
        stage.embedding.size_bias.data.fill_(np.arctanh(0.25))
    patches = explain(model, IMAGE).patches
    grid_shapes = {stage: boxes.shape[:2] for stage, boxes in patches.items()}
    assert grid_shapes == {2: (8, 12), 3: (4, 6), 4: (2, 3)}
    for stage, boxes in patches.items():
        stride = 3 * 2 ** (stage + 1)
        y, x = (np.indices(boxes.shape[:2]) + 0.5) * stride
        expected = np.dstack([x, y, x, y]) + np.array([-1, -1, 1, 1]) * stride / 4
        np.testing.assert_allclose(boxes, expected, atol=1e-2)


@pytest.mark.parametrize("config_name", ["detr_r50", "anchor_detr_r50", "dn_detr_r50"])
def test_attention_maps_correspond_to_the_top_detections(config_name, tmp_path):
    weights = save_untrained_checkpoint(config_name, tmp_path)
    explanation = explain(load_detector(weights=weights), IMAGE, threshold=0, most=3)
    expected = Predictor(weights, threshold=0, precision="fp32")(IMAGE)
    np.testing.assert_allclose(explanation.result.scores, expected.scores[:3], atol=1e-4)
    assert explanation.attention.shape == (3, 120, 288)
    # The weights of a 2×3 feature map sum to 1.
    np.testing.assert_allclose(explanation.attention.mean((1, 2)), 1 / 6, rtol=1e-2)


def test_explained_result_has_masks_and_draws_them(mask_weights, shapes):
    path = shapes / "val/00001.png"
    result = explain(load_detector(weights=mask_weights), path, threshold=0, most=3).result
    expected = Predictor(mask_weights, threshold=0, precision="fp32")(path)
    assert result.masks.any()
    assert (result.masks == expected.masks[:3]).mean() > 0.999
    assert (np.asarray(result.draw()) != np.asarray(replace(result, run_lengths=None).draw())).any()


@pytest.mark.parametrize(
    ("config_name", "plot_names"),
    [
        ("dino_dpt_tiny", {"sampling", "patches"}),
        ("dab_detr_r50", {"attention"}),
        ("retinanet_dpt_tiny", {"patches"}),
    ],
)
def test_command_writes_the_plots_that_the_model_supports(
    config_name, plot_names, tmp_path, run_command
):
    PIL.Image.fromarray(IMAGE).save(tmp_path / "a.png")
    weights = save_untrained_checkpoint(config_name, tmp_path)
    run_command("explain", tmp_path / "a.png", "--weights", weights, "--out", tmp_path / "out")
    actual = {path.name for path in (tmp_path / "out").iterdir()}
    assert actual == {f"a_{plot_name}.png" for plot_name in plot_names}
