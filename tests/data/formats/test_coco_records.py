import json
import math
from collections import Counter
from pathlib import Path

import pytest

from detr_plugins.data.splits import DataFolder, load_coco_file
from detr_plugins.errors import InputError
from detr_plugins.structures.annotations import MaskMode

from ...support.label_files import make_coco_document, read_repaired_records, write_coco_file
from ...support.labeled_data import DOG, make_coco_text, write_file, write_unique_image


def test_real_dialects_give_equal_objects(real_data):
    def load_objects(path):
        annotations = load_coco_file(path, real_data / "bccd/images").repair_boxes()
        assert annotations.get_real_classes() == ["RBC", "WBC", "Platelets"]
        assert len(annotations.images) == 3
        columns = annotations.image_indices, annotations.labels, annotations.xywh_boxes.tolist()
        return sorted(
            (annotations.images[image_index].path, annotations.classes[label], box)
            for image_index, label, box in zip(*columns, strict=True)
        )

    expected = load_objects(real_data / "dialects/clean.json")
    assert Counter(name for _, name, _ in expected) == {"RBC": 44, "WBC": 3, "Platelets": 2}
    messages = {
        "refuse_no_categories": "no categories",
        "refuse_two_images_one_id": "used for both",
    }
    for path in (real_data / "dialects").glob("*.json"):
        if path.stem in messages:
            with pytest.raises(InputError, match=messages[path.stem]):
                load_objects(path)
        else:
            assert load_objects(path) == expected, path.name


def add_roboflow_supercategory(document):
    for category in document["categories"]:
        category["supercategory"] = "animals"
    document["categories"].insert(0, {"id": 0, "name": "animals", "supercategory": "none"})
    for index, record in enumerate(document["annotations"]):
        record["id"] = index


def use_string_ids_and_repeat_categories(document):
    document["categories"] *= 2
    for record in (*document["images"], *document["annotations"], *document["categories"]):
        record.update({key: str(value) for key, value in record.items() if key.endswith("id")})


def reverse_records(document):
    for records in document.values():
        records.reverse()


def remove_image_sizes(document):
    for image in document["images"]:
        del image["width"], image["height"]


def use_windows_paths(document):
    for image in document["images"]:
        image["file_name"] = "C:\\up\\" + image["file_name"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "apply_dialect",
    [
        add_roboflow_supercategory,
        use_string_ids_and_repeat_categories,
        reverse_records,
        remove_image_sizes,
        use_windows_paths,
    ],
)
def test_generated_dialects_give_equal_objects(apply_dialect, encoding, tmp_path):
    document = make_coco_document()
    path = write_coco_file(tmp_path / "a.json", document, tmp_path)
    apply_dialect(document)
    path.write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    annotations = load_coco_file(path).repair_boxes()
    images = [annotations.images[index] for index in annotations.image_indices]
    assert annotations.get_real_classes() == ["cat", "dog"]
    assert [Path(image.path).name for image in images] == ["a.png", "b.png"]
    assert [annotations.classes[label] for label in annotations.labels] == ["dog"] * 2
    assert annotations.xywh_boxes.tolist() == [[0, 0, 10, 20]] * 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image_id": 9}, r"annotations\[0\]: its image_id 9"),
        ({"category_id": 3}, "category_id 3"),
        ({"bbox": [1, 2, 3]}, "not four numbers"),
        ({"bbox": [1, 2, 3, math.nan]}, "not finite"),
        ({"bbox": None}, "the key 'bbox' is missing"),
        ({"iscrowd": "maybe"}, "iscrowd must be 0 or 1, but is 'maybe'"),
    ],
)
def test_invalid_record_error_names_the_field(fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_repaired_records(tmp_path, [{"bbox": [1, 1, 5, 5], **fields}] * 3)


def test_cvat_rotated_box_is_enclosed_and_taco_infinite_box_is_dropped(tmp_path):
    rotated = {"bbox": [50, 90, 100, 20], "attributes": {"rotation": 90}}
    infinite = {"bbox": [math.inf, math.inf, -math.inf, -math.inf], "segmentation": []}
    annotations = read_repaired_records(tmp_path, [rotated, infinite], size=(300, 300))
    assert annotations.xywh_boxes.tolist() == [[90, 50, 20, 100]]
    assert sorted(annotations.repairs.values()) == [1, 1]


def test_polygon_without_outer_list_gives_mask_and_box(tmp_path):
    polygon = [4, 8, 20, 8, 20, 20]
    text = make_coco_text({"a.png": [DOG]}, segmentation=polygon, bbox=None)
    write_file(tmp_path / "a.json", text)
    write_unique_image(tmp_path / "a.png")
    annotations = DataFolder(tmp_path).source("test").load(MaskMode.REQUIRED)
    assert annotations.masks[0] == [polygon]
    assert annotations.xywh_boxes.tolist() == [list(DOG[1])]
