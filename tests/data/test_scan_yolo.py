"""Scanning YOLO directories: dataset YAML files, image lists and class names."""

import json
import shutil

import pytest

import detr_plugins
from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.structures.annotations import MaskMode

from ..support import formats
from ..support.labeled_data import (
    DOG,
    YAML_NAMES,
    assert_rejected,
    get_exclusion_reasons,
    list_files,
    make_yolo_text,
    read_objects,
    read_stems,
    write_file,
    write_labeled_images,
    write_unique_image,
    write_yolo_split,
)


def test_classes_file_may_extend_the_yaml_names(tmp_path):
    write_labeled_images(tmp_path / "photos", "yolo", 1, [("bird", DOG[1])], ("cat", "dog", "bird"))
    write_file(tmp_path / "data.yaml", YAML_NAMES)
    assert list(read_objects(tmp_path, "test").values()) == [[("bird", DOG[1])]]


def test_existing_yaml_path_is_used_literally(tmp_path):
    write_yolo_split(tmp_path / "new/train", "abc")
    write_yolo_split(tmp_path / "new/val", "v")
    write_yolo_split(tmp_path / "old/train", "defgh")
    text = f"{YAML_NAMES}train: [train/images, ../old/train/images]\nval: val/images"
    write_file(tmp_path / "new/data.yaml", text)
    assert read_stems(tmp_path / "new", "train") == list("abcdefgh")
    assert set(DataFolder(tmp_path / "new").get_file_report().read) == list_files(tmp_path)
    shutil.rmtree(tmp_path / "old")
    assert_rejected(tmp_path / "new", r"names \.\./old/train/images")


def test_darknet_lists_may_name_images_outside_the_root(tmp_path):
    write_yolo_split(tmp_path / "disk", "abc")
    write_file(tmp_path / "data/obj.names", "cat\ndog")
    write_file(tmp_path / "data/train.txt", "../disk/images/a.png")
    write_file(tmp_path / "data/valid.txt", str(tmp_path / "disk/images/b.png"))
    assert read_stems(tmp_path / "data", "train") == ["a"]
    assert read_stems(tmp_path / "data", "val") == ["b"]
    report = DataFolder(tmp_path / "data").get_file_report()
    assert "Left out 2, such as" in report.format_lines()[1]


def test_darknet_labels_file_names_the_classes(tmp_path):
    for split in ("train", "valid"):
        write_labeled_images(tmp_path / split, "yolo", 2)
        (tmp_path / split / "classes.txt").rename(tmp_path / split / "_darknet.labels")
    assert list(read_objects(tmp_path, "val").values()) == [[DOG]] * 2
    assert not get_exclusion_reasons(tmp_path)


def test_roboflow_paths_resolve_beside_their_yaml_in_a_nested_export(tmp_path):
    text = f"{YAML_NAMES}train: ../train/images\nval: ../valid/images\n"
    for root, names in ((tmp_path, "ab"), (tmp_path / "more", "cd")):
        write_yolo_split(root / "train", names[0])
        write_yolo_split(root / "valid", names[1])
        write_file(root / "data.yaml", f"{text}roboflow: {{version: 1}}")
    assert read_stems([tmp_path, tmp_path / "more"], "train") == ["a", "c"]
    write_file(tmp_path / "more/data.yaml", text)
    assert_rejected(tmp_path / "more", "also how Roboflow means")


@pytest.mark.parametrize("missing_path", ["mine/val/images", "holdout/images"])
def test_missing_split_directory_is_rejected_without_a_fallback(missing_path, tmp_path):
    write_yolo_split(tmp_path, "ab")
    write_yolo_split(tmp_path / "other/val", "cd")
    write_file(tmp_path / "data.yaml", f"{YAML_NAMES}train: images\nval: {missing_path}")
    assert_rejected(tmp_path, f"names {missing_path} for its val split")


@pytest.mark.parametrize(
    "yaml_splits",
    [
        "val: null",
        "val: val\ntest: missing",
        "val: val\ntest: unlabeled",
        "val: val\ntest: list.txt",
    ],
)
def test_missing_or_unlabeled_test_split_falls_back_to_validation(
    yaml_splits, tmp_path, run_command
):
    write_labeled_images(tmp_path / "train", "yolo", 5)
    write_labeled_images(tmp_path / "val", "yolo", 2)
    write_unique_image(tmp_path / "unlabeled/a.png")
    write_file(tmp_path / "list.txt", "./images/test2017/1.jpg")
    write_file(tmp_path / "data.yaml", f"{YAML_NAMES}train: train\n{yaml_splits}")
    splits = json.loads(run_command("check-data", tmp_path, "--json"))
    assert list(splits) == ["train", "val"]
    assert get_exclusion_reasons(tmp_path)["unlabeled/a.png"] == "images without labels"
    assert bool(splits["train"]["account"]["notes"]) == yaml_splits.endswith(("missing", "txt"))
    assert read_objects(tmp_path, "test") == read_objects(tmp_path, "val")


def test_class_names_are_resolved_per_directory(tmp_path):
    write_labeled_images(tmp_path / "a", "yolo", 1, classes=("cat", "dog"))
    write_labeled_images(tmp_path / "b", "yolo", 1, classes=("dog", "cat"))
    write_labeled_images(tmp_path / "c", "yolo", 1, classes=("cat", "", "dog", "bird", ""))
    assert list(read_objects(tmp_path, "test").values()) == [[DOG]] * 3
    write_file(tmp_path / "c/c0.txt", make_yolo_text())
    assert_rejected(tmp_path, "line 2 of .*classes.txt, which is blank")
    write_file(tmp_path / "data.yaml", YAML_NAMES)
    assert_rejected(tmp_path, r"Class 0 is 'cat' in .*data\.yaml, and 'dog' in .*classes\.txt")
    (tmp_path / "b/classes.txt").rename(tmp_path / "b/obj.names")
    assert_rejected(tmp_path, r"'dog' is class 1 in .*data\.yaml, and 0 in .*obj\.names")


@pytest.mark.slow
def test_box_row_among_polygons_is_reported_with_its_file(trained_model, tmp_path):
    weights, data = trained_model
    formats.write_yolo_polygons(data, tmp_path)
    write_file(tmp_path / "labels/val/00002.txt", "0 .5 .5 .2 .2")
    (note,) = detr_plugins.evaluate(weights, tmp_path)["repairs"]
    assert "no masks are scored" in note
    assert note.endswith("00002.txt")
    with pytest.raises(InputError, match=r"00002\.txt: an object has no segmentation"):
        DataFolder(tmp_path).source("val").load(MaskMode.REQUIRED)


def test_dataset_yaml_may_list_images_and_model_yaml_is_excluded(tmp_path):
    write_yolo_split(tmp_path, "abc")
    assert_rejected(tmp_path, "nothing names its classes. Put a classes.txt")
    write_file(tmp_path / "yolov5s.yaml", "nc: 80\nbackbone: [[-1, 1, Conv]]\nhead: []")
    write_file(
        tmp_path / "data.yaml",
        f"{YAML_NAMES}train: [images/a.png, images/b.png]\nval: images/c.png",
    )
    assert (read_stems(tmp_path, "train"), read_stems(tmp_path, "val")) == (["a", "b"], ["c"])
    assert list(get_exclusion_reasons(tmp_path)) == ["yolov5s.yaml"]
