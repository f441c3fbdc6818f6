"""Ground truth and detections for the evaluation tests."""

import json

import numpy as np

from detr_plugins.evaluation.scoring import evaluate_image
from detr_plugins.structures.annotations import GroundTruth
from detr_plugins.structures.detections import ImageDetections


def make_triangle(x, y, width, height):
    """Return the COCO polygons of the upper left half of a box."""
    return [[x, y, x + width, y, x, y + height]]


def write_random_coco_files(seed, directory):
    """Write an annotations file and a results file for 8 images, and return their paths.

    They have crowds, tied scores, empty images, an unused class and more than 100 detections.
    """
    random = np.random.default_rng(seed)
    objects = []
    results = []
    for image_id in range(1, 9):
        for _ in range(random.integers(0, 12)):
            box = [*random.uniform(0, 150, 2), *random.uniform(5, 150, 2)]
            record = {"image_id": image_id, "category_id": int(random.integers(1, 4))}
            fields = {
                "id": len(objects) + 1,
                "bbox": box,
                "area": box[2] * box[3] / 2,
                "segmentation": make_triangle(*box),
                "iscrowd": int(random.random() < 0.15),
            }
            objects.append(record | fields)
            for _ in range(random.choice([0, 1, 3, 120], p=[0.2, 0.5, 0.27, 0.03])):
                noisy_box = (np.array(box) * random.normal(1, 0.07, 4)).tolist()
                results.append(record | {"bbox": noisy_box, "score": round(random.random(), 1)})
    images = [
        {"id": image_id, "file_name": f"{image_id}.jpg", "height": 300, "width": 300}
        for image_id in random.permutation(9).tolist()
        if image_id
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 5)]
    annotations_path = directory / "annotations.json"
    annotations_path.write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    results_path = directory / "results.json"
    results_path.write_text(json.dumps(results))
    return annotations_path, results_path


def make_image_evaluation(objects, detections, path=None):
    """Evaluate 10×10 boxes in one row: `objects` are (label, x), `detections` (label, x, score)."""

    def make_boxes(rows):
        return np.array([[row[1], 0, 10, 10] for row in rows], float).reshape(-1, 4)

    ground_truth = GroundTruth(
        make_boxes(objects),
        labels=np.array([label for label, _ in objects], int),
        areas=np.full(len(objects), 100.0),
        crowd=np.zeros(len(objects), bool),
        masks=None,
        size=(64, 96),
        is_repaired=False,
    )
    labels = np.array([label for label, _, _ in detections])
    scores = np.array([score for _, _, score in detections])
    image_detections = ImageDetections.from_xywh(make_boxes(detections), labels, scores)
    return evaluate_image(ground_truth, image_detections, path)
