"""The `threshold`, `nms`, `classes` and `size` options of a prediction."""

import json

import numpy as np
import pytest

from detr_plugins import Predictor
from detr_plugins.configuration.input_size import replace_long_edge
from detr_plugins.errors import InputError

from ..support.oracle import make_oracle_predictor, make_test_image
from .images import encode_png


def test_call_overrides_threshold_and_classes_for_that_call_only(monkeypatch):
    predictor = make_oracle_predictor(monkeypatch, threshold=0.6, classes=["blue", "red"])
    assert predictor(make_test_image(), threshold=0.1).names == ["red", "blue"]
    assert predictor(make_test_image(), classes="green").labels.tolist() == [1]
    assert predictor(make_test_image()).names == ["red"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["redd"]}, "meant to be 'red'"),
        ({"classes": []}, "classes is empty"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"nms": "0.5"}, "from 0 to 1"),
        ({"tile": 8}, "from 32"),
        ({"size": (640, 480)}, "whole number"),
        ({"size": 640}, "cannot take another size"),
    ],
)
def test_invalid_option_is_rejected_before_any_prediction(options, message, monkeypatch):
    with pytest.raises(InputError, match=message):
        make_oracle_predictor(monkeypatch, **options)
    with pytest.raises(TypeError, match="meant to be 'threshold'"):
        Predictor("oracle").stream([], treshold=0.5)


def test_stored_nms_applies_unless_overridden_or_threshold_is_zero(
    monkeypatch, tmp_path, run_command
):
    predictor = make_oracle_predictor(monkeypatch, duplicates=True, metadata={"nms": 0.7})
    cases = [{}, {"threshold": 0.1}, {"threshold": 0, "nms": 0.5}, {"nms": 1}, {"threshold": 0}]
    assert [len(predictor(make_test_image(), **options)) for options in cases] == [3, 3, 3, 6, 6]
    (tmp_path / "a.png").write_bytes(encode_png(make_test_image()))
    arguments = ["predict", tmp_path / "a.png", "--weights", "oracle", "--out", tmp_path]
    assert "after NMS with an IoU threshold of 0.7" in run_command(*arguments)
    run_command(*arguments, "--nms", 1, "--classes", "green", "blue")
    records = json.loads((tmp_path / "predictions.json").read_text())
    assert [record["label"] for record in records] == ["green", "green", "blue", "blue"]


def test_classes_option_filters_panoptic_segments(panoptic_predictor, shapes):
    path = shapes / "val/00001.png"
    assert panoptic_predictor(path, classes="triangle").segments.min() == 1001
    assert panoptic_predictor(path, classes="disc").segments.max() == -1


def test_size_sets_the_long_edge_and_boxes_stay_in_original_pixels(trained_model):
    weights, data_directory = trained_model
    path = data_directory / "val/00001.png"
    default_result = Predictor(weights)(path)[0]
    predictor = Predictor(weights, size=72)
    assert predictor.preprocess(np.zeros((50, 100, 3), np.uint8)).pixels.shape == (3, 36, 72)
    assert 0 < abs(predictor(path).boxes - default_result.boxes).max(1).min() < 3


def test_size_preserves_the_resize_type():
    stretch = {"type": "Resize", "scale": (640, 320)}
    pad = {"type": "Pad", "size": (640, 320)}
    expected = [stretch | {"scale": (96, 48)}, pad | {"size": (96, 48)}]
    assert replace_long_edge([stretch, pad], 96) == expected
    short_side_resize = {"type": "ShortSideResize", "scale": (1333, 800)}
    assert replace_long_edge([short_side_resize], 96) == [short_side_resize | {"scale": (96, 96)}]


@pytest.mark.parametrize(
    ("scale", "multiple", "size", "expected"),
    [
        ((640, 640), 32, 100, (96, 96)),
        ((640, 640), 32, 113, (128, 128)),
        ((384, 384), 56, 32, (56, 56)),
        ((512, 384), 32, 160, (128, 160)),
        ((640, 640), 1, 100, (100, 100)),
    ],
)
def test_size_is_rounded_so_that_stretched_images_have_no_padding(
    scale, multiple, size, expected, monkeypatch, tmp_path, run_command
):
    metadata = {"preparation": [{"type": "Resize", "scale": scale}], "pad_to_multiple": multiple}
    predictor = make_oracle_predictor(monkeypatch, metadata=metadata, size=size)
    assert predictor.preprocess(make_test_image()).pixels.shape[1:] == expected
    (tmp_path / "a.png").write_bytes(encode_png(make_test_image()))
    options = ["--weights", "oracle", "--out", tmp_path, "--size", size]
    output = run_command("predict", tmp_path, *options)
    assert (f"rounded to {max(expected)}" in output) == (size != max(expected))
