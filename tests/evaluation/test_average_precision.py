import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.evaluation.average_precision import APEvaluator, match_image
from detr_plugins.evaluation.predictions_file import read_predictions
from detr_plugins.evaluation.scoring import evaluate_detections
from detr_plugins.structures.annotations import MaskMode
from detr_plugins.structures.detections import ImageDetections
from detr_plugins.structures.rle import encode_mask

from .examples import make_triangle, write_random_coco_files

METRIC_NAMES = ["AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"]


def compute_pycocotools_metrics(annotations_path, results, iou_type="bbox"):
    """Return the `METRIC_NAMES` values as a `pytest.approx`."""
    coco = COCO(annotations_path)
    coco.dataset.setdefault("info", {})
    evaluator = COCOeval(coco, coco.loadRes(results), iou_type)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return pytest.approx(evaluator.stats[:6].tolist(), abs=1e-6)


def compute_metrics(annotations, detections, strict=False, prefix=""):
    """Return the `METRIC_NAMES` values, with pycocotools' -1 for None."""
    metrics = evaluate_detections(annotations, detections, strict).metrics
    values = [metrics[prefix + name] for name in METRIC_NAMES]
    return [-1 if value is None else value for value in values]


@pytest.mark.parametrize("seed", range(8))
def test_box_and_mask_ap_equal_pycocotools(seed, tmp_path):
    annotations_path, results_path = write_random_coco_files(seed, tmp_path)
    annotations = read_annotations(annotations_path, MaskMode.REQUIRED).repair_boxes()
    detections = read_predictions(results_path, annotations)
    expected = compute_pycocotools_metrics(annotations_path, str(results_path))
    assert compute_metrics(annotations, detections) == expected

    def encode_triangle(box):
        return encode_mask(make_triangle(*box), (300, 300))

    records = json.loads(results_path.read_text())
    for record in records:
        record["segmentation"] = encode_triangle(record.pop("bbox"))
    detections = [
        image._replace(masks=list(map(encode_triangle, image.xywh_boxes.tolist())))
        for image in detections
    ]
    expected = compute_pycocotools_metrics(annotations_path, records, "segm")
    assert compute_metrics(annotations, detections, prefix="mask_") == expected


def test_decimal_boxes_on_iou_and_area_thresholds_equal_pycocotools(tmp_path):
    """Each IoU is 0.5 and each area is 32², up to rounding that a conversion to xyxy changes."""
    annotations_path, results_path = write_random_coco_files(0, tmp_path)
    offsets = np.random.default_rng(0).uniform(0, 200, (8, 2)).round(2).tolist()
    objects = []
    results = []
    for image_id, (x, y) in enumerate(offsets, 1):
        record = {"id": image_id, "image_id": image_id, "category_id": 1, "iscrowd": 0}
        objects.append(record | {"bbox": [x, y, 20.2, 10.3], "area": 20.2 * 10.3})
        results.append(record | {"bbox": [x, y, 10.1, 10.3], "score": 0.5})
        results.append(record | {"bbox": [y + 50, x + 50, 25.6, 40], "score": 0.9})
    content = json.loads(annotations_path.read_text()) | {"annotations": objects}
    annotations_path.write_text(json.dumps(content))
    results_path.write_text(json.dumps(results))
    annotations = read_annotations(annotations_path)
    xywh_detections = read_predictions(results_path, annotations)
    xyxy_detections = [image._replace(stored_xywh_boxes=None) for image in xywh_detections]
    expected = compute_pycocotools_metrics(annotations_path, str(results_path))
    assert compute_metrics(annotations, xywh_detections, strict=True) == expected
    assert compute_metrics(annotations, xyxy_detections, strict=True) != expected


def test_real_detections_equal_pycocotools(real_data):
    annotations_path = real_data / "coco_val45/instances.json"
    results_path = real_data / "coco_val45/detr_r50_detections.json"
    annotations = read_annotations(annotations_path).repair_boxes()
    actual = compute_metrics(annotations, read_predictions(results_path, annotations))
    assert actual == compute_pycocotools_metrics(annotations_path, str(results_path))
    assert round(actual[0], 4) == 0.4331


def test_ground_truth_as_detections_has_ap_of_one(real_data):
    paths = [*real_data.glob("exports/*.json"), *real_data.glob("dialects/[!r]*.json")]
    for path in paths:
        original = read_annotations(path)
        repaired = original.repair_boxes()
        for source in (original, repaired):
            detections = [
                ImageDetections.from_xywh(
                    image.xywh_boxes, image.labels, np.ones(len(image.labels))
                )
                for image in map(source.get_ground_truth, range(len(source.images)))
            ]
            metrics = evaluate_detections(repaired, detections, strict=False).metrics
            assert metrics["AP"] == pytest.approx(1), path.name
    assert len(paths) > 10


@pytest.mark.parametrize(
    ("object_count", "strict", "expected"), [(1, True, 1), (150, False, 1), (150, True, 67 / 101)]
)
def test_ap_with_zero_based_ids_and_crowded_image(object_count, strict, expected, tmp_path):
    records = [
        {"id": index, "image_id": 0, "category_id": 0, "bbox": [9 * index, 0, 8, 8], "score": 1}
        for index in range(object_count)
    ]
    content = {
        "images": [{"id": 0, "file_name": "a.jpg"}],
        "categories": [{"id": 0, "name": "a"}],
        "annotations": records,
    }
    (tmp_path / "annotations.json").write_text(json.dumps(content))
    (tmp_path / "results.json").write_text(json.dumps(records))
    annotations = read_annotations(tmp_path / "annotations.json")
    detections = read_predictions(tmp_path / "results.json", annotations)
    metrics = evaluate_detections(annotations, detections, strict).metrics
    assert metrics["AP"] == pytest.approx(expected)


def test_bootstrap_ap_equals_ap_of_repeated_images(tmp_path):
    annotations_path, results_path = write_random_coco_files(0, tmp_path)
    annotations = read_annotations(annotations_path)
    random = np.random.default_rng(0)
    matches = []
    for index, detections in enumerate(read_predictions(results_path, annotations)):
        without_ties = detections._replace(scores=random.random(len(detections.scores)))
        matches.append(match_image(annotations.get_ground_truth(index), without_ties))
    expected = []
    for counts in np.random.RandomState(0).multinomial(8, [1 / 8] * 8, 5):
        sample = [matches[index] for index in np.repeat(np.arange(8), counts)]
        expected.append(APEvaluator(sample, annotations.classes, False).compute_metrics()["AP"])
    actual = APEvaluator(matches, annotations.classes, False).compute_bootstrap_ap(5)
    assert actual.tolist() == pytest.approx(expected)
