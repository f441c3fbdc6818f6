"""`Predictor` with instance and panoptic segmentation models, from labels to export."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detr_plugins import Predictor, export_onnx, load_detector, train
from detr_plugins.data.splits import DataFolder
from detr_plugins.structures.annotations import MaskMode
from detr_plugins.structures.detections import OutputOptions
from detr_plugins.structures.rle import encode_mask
from tools.toys import make_tiny_config

from ..support.dependencies import require_library
from ..support.formats import write_labelme_polygons, write_yolo_polygons
from ..support.runs import make_run_config, save_untrained_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("write_polygons", [write_yolo_polygons, write_labelme_polygons])
def test_polygon_labels_match_coco_masks_and_fine_tune(
    write_polygons, mask_weights, shapes, tmp_path
):
    data_directory = tmp_path / "data"
    write_polygons(shapes, data_directory)
    polygon_labels = DataFolder(data_directory).source("val").load(MaskMode.REQUIRED)
    coco_labels = DataFolder(shapes).source("val").load(MaskMode.REQUIRED)
    for index, image in enumerate(polygon_labels.images):
        actual, expected = (
            [encode_mask(mask, image.size) for mask in labels.get_ground_truth(index).masks]
            for labels in (polygon_labels, coco_labels)
        )
        assert coco_mask.iou(actual, expected, [0] * len(expected)).diagonal().min() > 0.99
    config = make_tiny_config("mask_dino_r50")
    run = train(config, data_directory, mask_weights, work_dir=tmp_path / "run", epochs=1, size=64)
    assert "coco/segm_mAP" in run.validation


def test_panoptic_model_returns_segments(panoptic_predictor, shapes):
    result = panoptic_predictor(shapes / "val/00001.png")
    assert result.segments.shape == (80, 64)
    assert set(result.segments.ravel() % 1000) == {1}


def test_segments_are_void_if_no_query_passes_the_mask_threshold(shapes, tmp_path):
    detector = load_detector(weights=save_untrained_checkpoint("mask_dino_r50_panoptic", tmp_path))
    detector.test_cfg["mask_threshold"] = 1
    assert (Predictor(detector)(shapes / "val/00001.png").segments == -1).all()


def test_engine_encodes_rle_only_for_detections_above_the_threshold(mask_weights):
    predictor = Predictor(mask_weights, threshold=0)
    image = np.zeros((750, 1000, 3), np.uint8)
    for min_score, mask_count in ((0, 36), (1, 0)):
        output_options = OutputOptions(min_score, use_rle=True)
        (sample,) = predictor.engine.predict_samples([predictor.preprocess(image)], output_options)
        assert [rle["size"] for rle in sample.pred_instances.masks] == [[750, 1000]] * mask_count
    predictor.threshold = 1
    assert predictor(image).masks.shape == (0, 750, 1000)


def test_mask_rcnn_records_hold_its_masks(shapes, tmp_path):
    config = make_run_config("mask_rcnn_dpt_tiny", shapes, tmp_path)
    config.model.test_cfg.update(rpn={**config.model.test_cfg.rpn, "max_per_img": 5})
    result = Predictor(load_detector(config), threshold=0)(shapes / "val/00001.png")
    records = json.loads(json.dumps(result.records()))
    assert len(records) > 0
    decoded_masks = coco_mask.decode([record["segmentation"] for record in records])
    assert (decoded_masks.transpose(2, 0, 1) == result.masks).all()
    assert result.masks.shape[1:] == (80, 64)


@pytest.mark.slow
def test_exported_panoptic_model_returns_only_thing_classes(shapes, tmp_path):
    onnxruntime = require_library("onnxruntime")
    weights = save_untrained_checkpoint("mask_dino_r50_panoptic", tmp_path)
    detector = load_detector(weights=weights, device="cpu")
    detector.test_cfg["things"] = [0, 2]
    onnx_path = tmp_path / "model.onnx"
    assert export_onnx(detector, onnx_path, (64, 96))["masks"] < 1e-5
    image_path = shapes / "val/00002.png"  # 64×96 pixels
    actual = Predictor(onnx_path, threshold=0)(image_path)
    expected = Predictor(detector, threshold=0)(image_path)
    assert set(actual.labels) == {0, 2}
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    pixels = expected.image.transpose(2, 0, 1)[None].astype(np.float32)
    inputs = {"images": pixels, "sizes": np.array([[64, 96]])}
    (scores,) = onnxruntime.InferenceSession(onnx_path).run(["scores"], inputs)[0]
    np.testing.assert_allclose(scores[scores > 0], expected.scores[expected.scores > 0], atol=1e-5)
