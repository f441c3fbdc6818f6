"""Of the data directories with one image, the first sets its split and the last its labels."""

import shutil

from detr_plugins.data.splits import DataFolder

from ...support.labeled_data import (
    CAT,
    DOG,
    read_objects,
    read_objects_by_content,
    write_labeled_images,
)


def test_later_directory_overrides_labels_but_not_splits(tmp_path, run_command):
    first = tmp_path / "first"
    later = tmp_path / "later"
    write_labeled_images(first, "yolo", 10)
    write_labeled_images(later, "coco", 10, [CAT, DOG])
    for index in range(10):
        shutil.copy(first / f"first{index}.png", later / f"later{index}.png")
    for split in ("train", "val"):
        expected = {content: [CAT, DOG] for content in read_objects_by_content(first, split)}
        assert read_objects_by_content([first, later], split) == expected
        assert len(read_objects([first, later], split)) == len(expected)
    report = run_command("check-data", first, later)
    assert "A later --data directory changes the labels of 10 images" in report
    assert list(read_objects([later, first], "test").values()) == [[DOG]] * 10


def test_background_in_a_later_directory_does_not_replace_labels(tmp_path):
    write_labeled_images(tmp_path / "first", "yolo", "a")
    write_labeled_images(tmp_path / "later", "yolo", "b")
    shutil.copy(tmp_path / "first/a.png", tmp_path / "later")
    roots = [tmp_path / "first", tmp_path / "later"]
    assert list(read_objects(roots, "test").values()) == [[DOG]] * 2
    assert not DataFolder(roots).get_file_report().notes


def test_split_whose_images_all_belong_to_an_earlier_directory_is_absent(tmp_path):
    write_labeled_images(tmp_path / "first", "voc", 5)
    write_labeled_images(tmp_path / "later/train", "voc", 2)
    write_labeled_images(tmp_path / "later/test", "voc", "a")
    shutil.copy(tmp_path / "first/first0.png", tmp_path / "later/test/a.png")
    assert DataFolder([tmp_path / "first", tmp_path / "later"]).splits == ["all", "train"]
