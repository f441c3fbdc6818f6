"""Tiled inference on large images."""

import json
import tracemalloc

import cv2
import numpy as np
import PIL.Image
import pytest

from detr_plugins import Predictor
from detr_plugins.errors import InputError
from detr_plugins.structures.detections import ImageDetections
from detr_plugins.structures.tiles import detect_in_tiles
from tools.benchmarks.inference_api import Mosaic
from tools.shapes import write_shapes_dataset

from ..support.oracle import BOX_MARGIN, make_oracle_predictor
from ..support.runs import save_untrained_checkpoint

TILE_SIZE = 64


def draw_random_shapes(rng, image_size, max_length):
    """Return an RGB image of rectangles and ellipses that do not touch."""
    rgb = np.zeros((*image_size, 3), np.uint8)
    is_occupied = np.zeros(image_size, bool)
    for _ in range(40):
        width, height = rng.integers(2, max_length, 2).tolist()
        x, y = (int(rng.integers(length)) for length in image_size[::-1])
        if not is_occupied[max(y - 2, 0) : y + height + 2, max(x - 2, 0) : x + width + 2].any():
            is_occupied[y : y + height, x : x + width] = True
            color = (np.eye(3)[rng.integers(3)] * rng.integers(100, 256)).tolist()
            if rng.random() < 0.5 and min(width, height) > 8:
                center = x + (width - 1) / 2, y + (height - 1) / 2
                cv2.ellipse(rgb, (center, (width - 2, height - 2), 0), color, -1)
            else:
                rgb[y : y + height, x : x + width] = color
    return rgb


def sort_detections(result):
    rle_counts = [rle["counts"] for rle in result.run_lengths]
    return sorted(zip(rle_counts, result.names, result.boxes.round().tolist(), strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_tiled_result_equals_untiled_result_for_a_perfect_model(seed, monkeypatch):
    """Objects are small, larger than the tile overlap, or larger than a tile."""
    rng = np.random.default_rng(seed)
    predictor = make_oracle_predictor(monkeypatch, batch_size=1 + seed % 4)
    rgb = draw_random_shapes(rng, tuple(rng.integers(30, 260, 2)), (14, 56, 150)[seed % 3])
    actual = predictor(rgb, tile=TILE_SIZE)
    expected = predictor(rgb)
    assert sort_detections(actual) == sort_detections(expected)
    assert actual.scores.tolist() == pytest.approx(expected.scores.tolist())


@pytest.mark.slow
def test_peak_memory_is_proportional_to_the_image_size(monkeypatch):
    rgb = np.zeros((1024, 1024, 3), np.uint8)
    rgb.reshape(16, 64, 16, 64, 3)[:, 20:30, :, 20:30, 0] = 255
    predictor = make_oracle_predictor(monkeypatch, tile=128)
    predictor(rgb[:200, :200]).draw()  # A warm-up, which excludes one-time allocations.
    tracemalloc.start()
    try:
        result = predictor(rgb)
        _ = result.draw(), result.polygons
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result) == 256
    assert result.boxes.min() == pytest.approx(20 - BOX_MARGIN)
    assert peak_bytes < 4 * rgb.nbytes  # Dense masks would take 85 times the image's bytes.


@pytest.mark.parametrize(("left", "expected_count"), [(50, 1), (10, 2)])
def test_duplicate_is_dropped_if_another_tile_detects_one_object(left, expected_count):
    """Two tiles share the columns from 40 to 64, and only the first detects a duplicate."""

    def detect_in_crops(crops):
        first_boxes = np.array([[left, 9, 10, 10], [left, 10, 10, 10.0]])
        second_boxes = (first_boxes[:1] - (40, 0, 0, 0))[: left > 40]
        for boxes, _ in zip([first_boxes, second_boxes], crops, strict=False):
            scores = np.array([0.9, 0.4])[: len(boxes)]
            yield ImageDetections.from_xywh(boxes, np.zeros(len(boxes), int), scores)

    detections = detect_in_tiles(np.zeros((64, 104, 3), np.uint8), TILE_SIZE, detect_in_crops)
    assert len(detections.boxes) == expected_count


def test_false_positives_add_at_most_a_quarter_more_tiles():
    rng = np.random.default_rng(0)
    crop_counts = []

    def detect_random_boxes(crops):
        crop_counts.append(len(list(crops)))
        for _ in range(crop_counts[-1]):
            xywh_boxes = np.hstack([rng.uniform(0, 24, (30, 2)), rng.uniform(30, 40, (30, 2))])
            xywh_boxes[:, 0] = TILE_SIZE - xywh_boxes[:, 2]
            yield ImageDetections.from_xywh(xywh_boxes, np.zeros(30, int), np.linspace(1, 0, 30))

    detect_in_tiles(np.zeros((304, 304, 3), np.uint8), TILE_SIZE, detect_random_boxes)
    assert crop_counts == [36, 9]


@pytest.mark.slow
def test_objects_of_a_mosaic_are_detected_once_with_tiles_and_missed_without(
    trained_model, tmp_path, run_command
):
    """The baseline is prediction on the 48 separate images, where the model misses a few objects."""
    weights, _ = trained_model
    mosaic = Mosaic.from_directory(write_shapes_dataset(tmp_path / "data", 1, 48, [(64, 64)]))
    PIL.Image.fromarray(mosaic.rgb).save(tmp_path / "mosaic.png")

    def count_matches(*extra_options):
        options = ["--weights", weights, "--out", tmp_path / "out", "--nms", 0.5, *extra_options]
        run_command("predict", tmp_path / "mosaic.png", *options)
        return mosaic.count_matches(json.loads((tmp_path / "out/predictions.json").read_text()))

    untiled = count_matches()
    tiled = count_matches("--tile", 64)
    baseline = mosaic.count_matches_per_image(Predictor(weights, nms=0.5))
    assert (untiled.once, untiled.twice, tiled.twice) == (0, 0, 0)
    assert tiled.once >= baseline.once > 0.9 * len(mosaic.names)
    assert tiled.false_positives <= 5


def test_panoptic_model_rejects_tiling(tmp_path):
    predictor = Predictor(save_untrained_checkpoint("detr_r50_panoptic", tmp_path), tile=32)
    with pytest.raises(InputError, match=r"tile=32 is not supported.* cannot run in tiles"):
        predictor(np.zeros((40, 40, 3), np.uint8))
