import json

import pytest

from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.errors import InputError
from detr_plugins.evaluation.predictions_file import read_predictions

from .examples import write_random_coco_files


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"file_name": "99.jpg"}, "no image called"), ({"label": "zebra"}, "No label")],
)
def test_unknown_image_or_only_unknown_classes_are_rejected(overrides, message, tmp_path):
    annotations_path, results_path = write_random_coco_files(0, tmp_path)
    record = {"file_name": "in/1.jpg", "label": "class 1", "score": 1, "bbox": [0, 0, 1, 1]}
    results_path.write_text(json.dumps([record | overrides]))
    with pytest.raises(InputError, match=message):
        read_predictions(results_path, read_annotations(annotations_path))


def test_unknown_classes_are_counted_in_warning(tmp_path):
    annotations_path, results_path = write_random_coco_files(0, tmp_path)
    record = {"file_name": "1.jpg", "score": 1, "bbox": [0, 0, 1, 1]}
    results_path.write_text(json.dumps([record | {"label": name} for name in ("class 1", "zebra")]))
    with pytest.warns(UserWarning, match="'zebra': 1"):
        detections = read_predictions(results_path, read_annotations(annotations_path))
    assert detections[0].labels.tolist() == [0]
