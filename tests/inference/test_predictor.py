"""`Predictor`: streaming, threads, weight updates, and parity with MMDetection's APIs."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector

from detr_plugins import Predictor
from detr_plugins.checkpoints import serialization
from detr_plugins.checkpoints.builder import load_detector
from detr_plugins.checkpoints.loading import load_weights
from detr_plugins.configuration.configs import load_config
from detr_plugins.errors import InputError

from ..support.dependencies import require_library
from ..support.models import build_model, perturb_weights
from ..support.oracle import make_oracle_predictor, make_test_image
from ..support.runs import CLASSES, ROOT
from ..support.videos import encode_lossless_video


@pytest.mark.parametrize("shape", [(1, 1), (40, 1), (1, 40), (3000, 1), (1, 3000)])
def test_one_pixel_wide_image_is_predicted_or_raises_input_error(shape, untrained_weights):
    predictor = Predictor(untrained_weights, threshold=0)
    image = np.zeros((*shape, 3), np.uint8)
    if max(shape) < 96:
        assert np.isfinite(predictor(image).boxes).all()
    else:
        with pytest.raises(InputError, match="short side would be less than a pixel"):
            predictor(image)


@pytest.mark.slow
def test_results_match_mmdet_apis_with_an_unmodified_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The config's relative data paths do not exist here.
    config = load_config("detr_r50")
    config.model.bbox_head.num_classes = 3
    meta = {
        "detr_plugins": serialization.serialize_metadata(config),
        "dataset_meta": {"classes": CLASSES},
    }
    state_dict = perturb_weights(build_model(config), 0.01).state_dict()
    serialization.save_checkpoint({"meta": meta, "state_dict": state_dict}, tmp_path / "w.pth")
    cv2.imwrite("a.jpg", np.random.default_rng(0).integers(256, size=(20, 200, 3), dtype=np.uint8))
    actual = Predictor("w.pth", threshold=0, device="cpu")("a.jpg")

    config_path = ROOT / "configs/detr_r50.py"
    model = init_detector(config_path, "w.pth", device="cpu")
    assert model.dataset_meta["classes"] == CLASSES
    inferencer = DetInferencer(str(config_path), "w.pth", "cpu", show_progress=False)
    mmdet_predictions = [
        inferencer("a.jpg")["predictions"][0],
        inference_detector(model, "a.jpg").pred_instances.numpy(),
    ]
    for expected in mmdet_predictions:
        np.testing.assert_allclose(expected["scores"], actual.scores, atol=1e-4)
        expected_boxes = np.sort(expected["bboxes"], 0)
        np.testing.assert_allclose(expected_boxes, np.sort(actual.boxes, 0), atol=0.02)
        assert sorted(expected["labels"]) == sorted(actual.labels)


def test_concurrent_calls_match_sequential_calls(trained_model):
    weights, data_directory = trained_model
    predictor = Predictor(weights, threshold=0)
    paths = sorted((data_directory / "val").iterdir())
    expected = [result.boxes for result in predictor(paths)]
    with ThreadPoolExecutor(8) as executor:
        actual = [result.boxes for result in executor.map(predictor, paths * 4)]
    np.testing.assert_allclose(actual, expected * 4, atol=1e-3)


def test_weights_loaded_after_the_first_call_take_effect(untrained_weights, shapes, tmp_path):
    predictor = Predictor(untrained_weights, threshold=0)
    path = shapes / "val/00001.png"
    predictor(path)
    updated_model = perturb_weights(load_detector(weights=untrained_weights))
    torch.save(updated_model.state_dict(), tmp_path / "w.pth")
    load_weights(predictor.detector, tmp_path / "w.pth")
    actual = predictor(path)
    expected = Predictor(updated_model, threshold=0)(path)
    assert actual.scores == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_stream_does_not_prefetch_from_an_iterator(batch_size, monkeypatch):
    events = []

    def generate_frames():
        while True:
            events.append("read")
            yield make_test_image()

    results = make_oracle_predictor(monkeypatch, batch_size=batch_size).stream(generate_frames())
    assert not events
    for _ in range(3):
        events.append(len(next(results)))
    assert events == ["read", 3] * 3


def test_stream_of_a_video_or_capture_ignores_the_bgr_option(monkeypatch, tmp_path):
    require_library("av")
    frames = [np.roll(make_test_image(), shift, 0) for shift in range(8)]
    path = encode_lossless_video(tmp_path / "a.avi", frames)
    predictor = make_oracle_predictor(monkeypatch, bgr=True)
    capture = cv2.VideoCapture(str(path))
    next(predictor.stream(capture))
    next(predictor.stream(path))
    assert capture.get(cv2.CAP_PROP_POS_FRAMES) == 1
    assert predictor.engine.calls == 2
    for source in (path, cv2.VideoCapture(str(path))):
        results = Predictor("oracle", bgr=source is path).stream(source, classes="red")
        assert [round(result.boxes.item(1)) for result in results] == list(range(8))
    with pytest.raises(InputError, match="is not open"):
        next(predictor.stream(cv2.VideoCapture()))
    with pytest.raises(InputError, match=r"give it to Predictor\.stream"):
        predictor(capture)
