"""Behavior that the formats with one label file for each image share."""

import re

import numpy as np
import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError

from ...support import formats
from ...support.dependencies import require_library
from ...support.label_files import load_single_image
from ...support.labeled_data import list_files
from ...support.runs import copy_dataset


def load_objects(root, split):
    annotations = DataFolder(root).source(split).load()
    boxes = annotations.xywh_boxes.round(6).tolist()
    rows = zip(annotations.image_indices, annotations.labels, boxes, strict=True)
    return sorted(
        (annotations.images[image_index].content_hash, annotations.classes[label], box)
        for image_index, label, box in rows
    )


@pytest.mark.parametrize(
    "write_dataset",
    [
        formats.write_ultralytics,
        formats.write_roboflow,
        formats.write_darknet,
        formats.write_voc,
        formats.write_labelme,
    ],
)
def test_each_format_gives_the_same_objects_as_coco(write_dataset, shapes, tmp_path):
    write_dataset(shapes, tmp_path)
    for split in ("train", "val"):
        assert load_objects(tmp_path, split) == load_objects(shapes, split)


def test_coco_takes_precedence_in_directory_with_two_formats(shapes, tmp_path):
    root = copy_dataset(shapes, tmp_path / "both")
    formats.write_voc(shapes, root)
    assert DataFolder(root).source("train")[0].labels.path.name == "instances_train.json"


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("labelme_nuts_polygons", {"all": (2, 15)}),
        ("labelme_rectangles", {"all": (4, 10)}),
        ("voc_bccd", {"train": (3, 48), "val": (2, 34), "test": (1, 18)}),
        ("voc_cvat", {"all": (4, 10)}),
        ("voc_original_difficult", {"all": (4, 10)}),
        ("yolo_roboflow_cones", {"train": (3, 7), "val": (2, 5), "test": (1, 2)}),
        ("yolo_roboflow_ships_messy", {"train": (3, 2), "val": (2, 2), "test": (1, 1)}),
    ],
)
def test_real_datasets_have_expected_image_and_object_counts(name, expected_counts, real_data):
    root = real_data / "formats" / name
    data = DataFolder(root)
    counts = {}
    ignored_count = 0
    for split in data.splits:
        annotations = data.source(split.replace("all", "test")).load()
        counts[split] = (len(annotations.images), len(annotations.labels))
        ignored_count += annotations.ignored.sum()
    assert data.get_file_report().to_dict()["files"] == len(list_files(root))
    assert counts == expected_counts
    assert ignored_count == (3 if "difficult" in name else 0)


def test_yolo_and_voc_objects_match_supervision(shapes, tmp_path):
    dataset_class = require_library("supervision").DetectionDataset
    yolo_root = tmp_path / "yolo"
    voc_root = tmp_path / "voc"
    formats.write_ultralytics(shapes, yolo_root)
    formats.write_voc(shapes, voc_root)
    for path in voc_root.glob("Annotations/*.xml"):  # supervision would read parts as objects.
        path.write_text(re.sub("<part>.*?</part>|<size>.*?</size>", "", path.read_text()))
    references = {
        yolo_root: dataset_class.from_yolo(
            str(yolo_root / "images/val"), str(yolo_root / "labels/val"), str(yolo_root / "my.yaml")
        ),
        voc_root: dataset_class.from_pascal_voc(
            str(voc_root / "JPEGImages"), str(voc_root / "Annotations")
        ),
    }
    for root, reference in references.items():
        annotations = DataFolder(root).source("val").load()
        for index, image in enumerate(annotations.images):
            actual = annotations.get_ground_truth(index)
            expected = reference.annotations[image.path]
            expected_names = [reference.classes[label] for label in expected.class_id]
            assert [annotations.classes[label] for label in actual.labels] == expected_names
            np.testing.assert_allclose(actual.xyxy_boxes, expected.xyxy, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "text"),
    [("b.xml", "<annotation/>"), ("b.json", '{"shapes": [], "imagePath": "b.png"}')],
)
def test_error_names_label_file_without_image(name, text, tmp_path):
    with pytest.raises(
        InputError, match=f"{re.escape(name)}: label files whose images are missing"
    ):
        load_single_image(tmp_path, {name: text})
