"""`Result`: indexing, lazy pixels and conversions."""

import io
import pickle
import re
from itertools import product

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from pycocotools import mask as coco_mask

from detr_plugins import Predictor

from ..support.dependencies import require_library
from ..support.oracle import COLOR_NAMES, make_oracle_predictor, make_test_image
from .images import encode_png

NAMES = list(COLOR_NAMES)


def test_results_of_a_path_list_reload_their_pixels_lazily(trained_model, tmp_path, monkeypatch):
    weights, data_directory = trained_model
    predictor = Predictor(weights)
    monkeypatch.chdir(data_directory)
    expected = predictor("val/00001.png")
    first_result, second_result = predictor(["val/00001.png"] * 2)
    monkeypatch.chdir(tmp_path)
    assert first_result.draw() == expected.draw()
    assert repr(first_result) == repr(expected)
    assert len(pickle.dumps(first_result)) < expected.image.nbytes / 4
    assert np.array_equal(pickle.loads(pickle.dumps(first_result)).image, expected.image)
    for result in (expected, second_result):  # OpenCV draws in place.
        cv2.rectangle(result.image, (0, 0), (9, 9), (1, 2, 3))
        assert result.image[0, 0].tolist() == [1, 2, 3]


def test_repr_counts_classes_and_notebook_repr_is_a_jpeg(trained_model):
    weights, data_directory = trained_model
    result = Predictor(weights)(data_directory / "val/00001.png")
    assert re.fullmatch(r"<Result for a 64×64 image: \d × \w+(, \d × \w+)*>", repr(result))
    assert PIL.Image.open(io.BytesIO(result._repr_jpeg_())).size == (64, 64)


def test_result_accepts_an_index_a_slice_or_a_mask(monkeypatch, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(make_test_image()))
    (result,) = make_oracle_predictor(monkeypatch)(tmp_path)
    masks = result.masks
    polygons = [polygon.tolist() for polygon in result.polygons]
    cases = [
        (1, [1]),
        (-1, [2]),
        (slice(2), [0, 1]),
        ([2, 0], [2, 0]),
        (result.scores > 0.5, [0, 1]),
        ([False] * 3, []),
        ([], []),
    ]
    for index, rows in cases:
        subset = result[index]
        assert len(subset) == len(rows)
        assert subset.names == [NAMES[row] for row in rows]
        assert subset.records() == [result.records()[row] for row in rows]
        assert np.array_equal(subset.masks, masks[rows])
        assert [polygon.tolist() for polygon in subset.polygons] == [polygons[row] for row in rows]
        assert np.array_equal(subset.image, make_test_image())
    assert [detection.names for detection in result] == [[name] for name in NAMES]
    with pytest.raises(IndexError):
        result[3]


def test_result_accepts_lists_arrays_and_tensors_as_indices(monkeypatch):
    for row_count in (1, 3):
        result = make_oracle_predictor(monkeypatch)(make_test_image())[:row_count]
        for mask in product([False, True], repeat=row_count):
            indices = [index for index, is_kept in enumerate(mask) if is_kept]
            for convert in (list, np.array, torch.tensor):
                assert result[convert(mask)].names == [NAMES[index] for index in indices]
                assert result[convert(indices)].names == [NAMES[index] for index in indices]
        assert result[torch.tensor(0)].names == ["red"]
        with pytest.raises(IndexError):
            result[torch.ones(2, dtype=bool)]


def test_result_rejects_an_index_that_numpy_would_misread(monkeypatch):
    result = make_oracle_predictor(monkeypatch)(make_test_image())
    booleans = [result.names == "red", "red" in result.names, np.True_, torch.tensor(True)]
    invalid_arrays = [None, "red", 0.5, [[0]], result.boxes > 0, torch.ones(3, dtype=torch.uint8)]
    for index in [*booleans, *invalid_arrays]:
        with pytest.raises(TypeError, match="A Result"):
            result[index]


def test_polygons_rasterize_to_their_masks(monkeypatch):
    result = make_oracle_predictor(monkeypatch)(make_test_image())
    assert sorted(result.polygons[0].tolist()) == [[0, 0], [0, 10], [12, 0], [12, 10]]
    for label, polygon in enumerate(result.polygons):
        mask = coco_mask.decode(coco_mask.frPyObjects([polygon.ravel().tolist()], 48, 64))[..., 0]
        assert np.array_equal(mask, make_test_image()[..., label] > 0)
    assert make_oracle_predictor(monkeypatch, masks=False)(make_test_image()).polygons is None


@pytest.mark.parametrize("has_masks", [True, False])
def test_to_supervision_converts_every_field(has_masks, monkeypatch):
    supervision = require_library("supervision")
    result = make_oracle_predictor(monkeypatch, has_masks)(make_test_image())
    detections = result.to_supervision()
    assert np.array_equal(detections.xyxy, result.boxes)
    assert np.array_equal(detections.confidence, result.scores)
    assert detections.class_id.tolist() == [0, 1, 2]
    assert list(detections["class_name"]) == NAMES
    if has_masks:
        assert np.array_equal(detections.mask, make_test_image().transpose(2, 0, 1) > 0)
        annotated = supervision.MaskAnnotator().annotate(0 * make_test_image(), detections)
        assert annotated.any(2).sum() == 500
    assert len(result[[]].to_supervision()) == 0
