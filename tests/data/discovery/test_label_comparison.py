"""Two label sets of one image conflict only if they differ by more than rounding."""

import json
import random
import shutil

import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.structures.annotations import MaskMode

from ...support.labeled_data import (
    DOG,
    get_exclusion_reasons,
    make_coco_text,
    make_labelme_text,
    make_voc_text,
    make_yolo_text,
    read_objects,
    write_file,
    write_labeled_images,
    write_unique_image,
)

CONFLICT_MESSAGE = "two different sets of labels"
TRIANGLE = [4, 2, 36, 2, 4, 30]


@pytest.mark.parametrize("seed", range(10))
def test_conversion_rounding_is_not_a_conflict(seed, tmp_path):
    rng = random.Random(seed)
    boxes = [[rng.uniform(2, 15) for _ in range(4)] for _ in range(8)]
    objects = [("dog", box) for box in boxes]
    write_labeled_images(tmp_path, "coco", "a", objects)
    # This converter truncates the coordinates, and does not count pixels from 1.
    xyxy_boxes = [(int(x), int(y), int(x + w), int(y + h)) for x, y, w, h in reversed(boxes)]
    converted = [
        ("Dog", (x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1)) for x1, y1, x2, y2 in xyxy_boxes
    ]
    write_file(tmp_path / "a.xml", make_voc_text(converted))
    rows = (map(float, row.split()) for row in make_yolo_text(objects).splitlines())
    write_file(
        tmp_path / "a.txt", "\n".join(" ".join(f"{value:.3f}" for value in row) for row in rows)
    )
    write_file(tmp_path / "classes.txt", "cat\ndog")
    assert set(get_exclusion_reasons(tmp_path)) == {"a.xml", "a.txt", "classes.txt"}


def test_deleting_one_of_two_near_identical_boxes_is_a_conflict(tmp_path):
    write_labeled_images(tmp_path, "yolo", "a", [DOG, ("dog", (5, 8, 16, 12))])
    write_file(tmp_path / "a.xml", make_voc_text([DOG]))
    with pytest.raises(InputError, match=CONFLICT_MESSAGE):
        DataFolder(tmp_path)


def test_flags_conflict_only_within_one_format(tmp_path):
    write_labeled_images(tmp_path, "yolo", "a", [])
    write_file(tmp_path / "labels.json", make_coco_text({"a.png": [DOG]}, iscrowd=1))
    assert DataFolder(tmp_path).source("test").load().crowd.tolist() == [True]
    write_labeled_images(tmp_path, "voc", "b")
    shutil.copy(tmp_path / "b.png", tmp_path / "c.png")
    write_file(tmp_path / "c.xml", make_voc_text(extra="<difficult>1</difficult>"))
    with pytest.raises(InputError, match=CONFLICT_MESSAGE):
        DataFolder(tmp_path)


@pytest.mark.parametrize(
    ("points", "is_conflict"),
    [
        ([[4, 2], [35.5, 2], [4.4, 30]], False),
        ([[4, 2], [36, 2], [36, 30], [4, 30]], False),
        ([[4, 2], [36, 2], [36, 30]], True),
    ],
)
def test_masks_with_equal_boxes_are_compared(points, is_conflict, tmp_path):
    write_unique_image(tmp_path / "a.png")
    objects = {"a.png": [("dog", (4, 2, 32, 28))]}
    write_file(tmp_path / "labels.json", make_coco_text(objects, segmentation=[TRIANGLE]))
    write_file(
        tmp_path / "a.json", make_labelme_text("a.png", [], [{"label": "dog", "points": points}])
    )
    if is_conflict:
        with pytest.raises(InputError, match=CONFLICT_MESSAGE):
            DataFolder(tmp_path)
    else:
        annotations = DataFolder(tmp_path).source("test").load(MaskMode.REQUIRED)
        assert list(annotations.masks) == [[TRIANGLE]]


def test_repeated_coco_image_record_is_read_once_or_conflicts(tmp_path):
    write_unique_image(tmp_path / "a.png")
    document = json.loads(make_coco_text({"a.png": [DOG], "b.png": [DOG]}))
    document["images"][1]["file_name"] = "a.png"
    write_file(tmp_path / "labels.json", json.dumps(document))
    assert len(DataFolder(tmp_path).source("test").load().images) == 1
    document["annotations"].pop()
    write_file(tmp_path / "labels.json", json.dumps(document))
    with pytest.raises(InputError, match="under the image ids 0 and 1"):
        read_objects(tmp_path, "test")
