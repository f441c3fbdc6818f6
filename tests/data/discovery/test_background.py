"""An image without a label file is background only with evidence."""

import shutil

import pytest

from ...support.labeled_data import (
    DOG,
    LABEL_FORMATS,
    YAML_NAMES,
    get_exclusion_reasons,
    make_yolo_text,
    read_objects,
    write_file,
    write_labeled_images,
    write_unique_image,
    write_yolo_split,
)


def write_yolo_export(directory, stems="abc"):
    write_file(directory / "classes.txt", "cat\ndog")
    write_yolo_split(directory, stems)


def get_background_names(data, split="test"):
    return sorted(path.name for path, objects in read_objects(data, split).items() if not objects)


@pytest.mark.parametrize(
    "sibling", ["depth", "images/predictions", "runs/detect/train", "runs/detect/val"]
)
def test_directory_without_labels_is_excluded(sibling, tmp_path):
    write_yolo_export(tmp_path)
    for stem in "abc":
        write_unique_image(tmp_path / sibling / f"{stem}.png")
    assert list(read_objects(tmp_path, "test").values()) == [[DOG]] * 3
    assert get_exclusion_reasons(tmp_path) == {
        f"{sibling}/{stem}.png": "images without labels" for stem in "abc"
    }


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
@pytest.mark.parametrize("directory", ["raw", "photos"])
def test_unlabeled_copy_of_a_labeled_image_is_excluded(directory, label_format, tmp_path):
    write_labeled_images(tmp_path / "photos", label_format, "ab")
    write_file(tmp_path / directory / "0001.png", (tmp_path / "photos/a.png").read_bytes())
    assert list(read_objects(tmp_path, "test").values()) == [[DOG]] * 2
    assert get_exclusion_reasons(tmp_path) == {
        f"{directory}/0001.png": "copies of images that are read"
    }


def test_copy_of_an_image_that_is_labeled_in_no_split_is_not_background(tmp_path):
    for name in ("train", "val", "round2"):
        write_labeled_images(tmp_path / name, "yolo", 2)
    shutil.copy(tmp_path / "round2/round20.png", tmp_path / "train")
    assert not get_background_names(tmp_path, "train")


@pytest.mark.parametrize(
    "stem",
    ["light7.txt", "light_7", "Light007", "light7.png", "9f3a-light7", "other", "../val/light7"],
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_image_is_never_background_while_a_label_file_is_unmatched(stem, is_listed, tmp_path):
    for split in ("train", "val"):
        write_labeled_images(tmp_path / split, "yolo", 2)
    write_unique_image(tmp_path / "train/light7.png")
    if is_listed:
        write_file(tmp_path / "train.txt", "train/train0.png\ntrain/train1.png\ntrain/light7.png")
    assert get_background_names(tmp_path, "train") == ["light7.png"]
    write_file(tmp_path / f"train/{stem}.txt", make_yolo_text())
    assert list(read_objects(tmp_path, "train").values()) == [[DOG]] * 2
    assert (
        "where label files are without images"
        in get_exclusion_reasons(tmp_path)["train/light7.png"]
    )


def test_empty_label_file_is_evidence_beside_an_unmatched_one(tmp_path):
    write_yolo_export(tmp_path)
    write_file(tmp_path / "labels/a.txt")
    (tmp_path / "labels/b.txt").rename(tmp_path / "labels/b.txt.txt")
    assert get_background_names(tmp_path) == ["a.png"]


def test_directory_that_the_dataset_yaml_names_is_evidence(tmp_path):
    write_yolo_export(tmp_path)
    write_yolo_export(tmp_path / "val", "v")
    write_unique_image(tmp_path / "negatives/sky.png")
    write_unique_image(tmp_path / "images/predictions/drawn.png")
    write_file(tmp_path / "data.yaml", f"{YAML_NAMES}train: [images, negatives]\nval: val/images")
    assert get_background_names(tmp_path, "train") == ["sky.png"]
