"""Each label file is paired with the correct image, or reported as unmatched."""

import sys

import pytest

from detr_plugins.data.splits import DataFolder

from ...support.labeled_data import (
    CAT,
    DOG,
    get_exclusion_reasons,
    make_labelme_text,
    make_voc_text,
    read_objects,
    read_stems,
    write_file,
    write_labeled_images,
    write_unique_image,
)


def test_voc_labels_prefer_jpegimages_among_images_with_one_stem(tmp_path):
    for stem in "ab":
        write_unique_image(tmp_path / f"Depth/{stem}.png")
        write_unique_image(tmp_path / f"JPEGImages/{stem}.png")
    write_file(tmp_path / "Annotations/a.xml", make_voc_text())
    write_file(tmp_path / "ImageSets/Main/default.txt", "a\nb")
    expected = {tmp_path / "JPEGImages/a.png": [DOG], tmp_path / "JPEGImages/b.png": []}
    assert read_objects(tmp_path, "test") == expected


def test_unmatched_label_file_is_reported(tmp_path):
    for split in ("train", "val"):
        write_labeled_images(tmp_path / split, "yolo", ["frame1", "frame2", "frame3"])
    (tmp_path / "train/frame2.png").unlink()
    assert get_exclusion_reasons(tmp_path) == {
        "train/frame2.txt": "label files whose images are missing"
    }
    assert read_stems(tmp_path, "train") == ["frame1", "frame3"]


@pytest.mark.parametrize("layout", ["{split}/{name}", "{subdirectory}/{split}/{name}"])
@pytest.mark.parametrize("is_other_labeled", [True, False])
def test_voc_file_never_matches_an_image_of_another_split(layout, is_other_labeled, tmp_path):
    def get_path(subdirectory, split, name):
        return tmp_path / layout.format(subdirectory=subdirectory, split=split, name=name)

    for split, objects in (("train", [DOG]), ("val", [CAT])):
        for name in "ab":
            write_unique_image(get_path("photos", split, f"{name}.png"))
            write_file(get_path("xml", split, f"{name}.xml"), make_voc_text(objects))
    get_path("photos", "train", "a.png").unlink()
    if not is_other_labeled:
        get_path("xml", "val", "a.xml").unlink()
    assert read_objects(tmp_path, "train") == {get_path("photos", "train", "b.png"): [DOG]}
    assert "label files whose images are missing" in get_exclusion_reasons(tmp_path).values()


def test_labelme_file_prefers_the_image_with_its_stem_to_image_path(tmp_path):
    write_labeled_images(tmp_path, "labelme", ["f1"])
    write_unique_image(tmp_path / "cam2_f1.jpg")
    write_file(tmp_path / "cam2_f1.json", make_labelme_text("f1.png", [CAT]))
    assert read_objects(tmp_path, "test") == {
        tmp_path / "f1.png": [DOG],
        tmp_path / "cam2_f1.jpg": [CAT],
    }


def test_call_count_is_linear_in_voc_directories_with_equal_stems(tmp_path):
    def count_calls(directory_count):
        root = tmp_path / str(directory_count)
        events = []
        for index in range(directory_count):
            write_file(root / f"images/clip{index}/frame.png")
            write_file(root / f"boxes/clip{index}/frame.xml", make_voc_text())
        sys.setprofile(lambda *_: events.append(None))
        try:
            DataFolder(root)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(100) < 11 * count_calls(10)
