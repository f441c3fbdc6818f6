"""Scanning Pascal VOC directories: image lists, stated sizes and the pixel origin."""

import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError

from ..support.labeled_data import (
    DOG,
    HEIGHT,
    WIDTH,
    assert_rejected,
    get_exclusion_reasons,
    make_voc_text,
    read_objects,
    read_stems,
    write_file,
    write_labeled_images,
    write_unique_image,
)


def test_image_without_xml_is_background_only_if_listed(tmp_path):
    write_labeled_images(tmp_path, "voc", ["a", "b"])
    write_unique_image(tmp_path / "unlabeled.png")
    write_unique_image(tmp_path / "truncated.png")
    write_file(tmp_path / "truncated.xml")
    assert set(get_exclusion_reasons(tmp_path)) == {
        "unlabeled.png",
        "truncated.png",
        "truncated.xml",
    }
    write_file(tmp_path / "classes.txt", "dog")  # labelImg writes this file.
    write_file(tmp_path / "ImageSets/Main/train.txt", "a\nunlabeled\ntruncated")
    write_file(tmp_path / "ImageSets/Main/val.txt", "b\nmissing")
    assert list(read_objects(tmp_path, "train").values()) == [[DOG], [], []]
    assert set(get_exclusion_reasons(tmp_path)) == {"truncated.xml", "classes.txt"}
    assert "such as missing" in DataFolder(tmp_path).get_file_report().format_lines()[-1]
    write_file(tmp_path / "truncated.xml", "<annota")
    assert_rejected(tmp_path, r"truncated\.xml is not a VOC file")


@pytest.mark.parametrize(
    "list_names",
    [("Train", "Validation", "Test"), ("train", "valid", "test"), ("train1", "val1", "test1")],
)
def test_list_names_accept_every_split_keyword(list_names, tmp_path):
    for name, stem in zip(list_names, "abc", strict=True):
        write_unique_image(tmp_path / f"JPEGImages/{stem}.png")
        write_file(tmp_path / f"Annotations/{stem}.xml", make_voc_text())
        write_file(tmp_path / f"ImageSets/Main/{name}.txt", stem)
    write_file(tmp_path / "ImageSets/Main/dog_train.txt", "a  1\nb -1\n")
    actual = [read_stems(tmp_path, split) for split in ("train", "val", "test")]
    assert actual == [["a"], ["b"], ["c"]]


def test_images_resized_after_labeling_are_rejected(tmp_path):
    def read_with_stated_sizes(*sizes):
        for name, size in zip("abcd", sizes, strict=True):
            write_unique_image(tmp_path / f"{name}.png")
            write_file(tmp_path / f"{name}.xml", make_voc_text(size=size))
        return list(read_objects(tmp_path, "test").values())

    correct = (WIDTH, HEIGHT)
    scaled = (25, 20)
    assert read_with_stated_sizes(correct, correct, (0, 0), scaled) == [[DOG]] * 4
    # The boxes exceed this size, so it cannot be the size that they were drawn at.
    assert read_with_stated_sizes(*[(10, 8)] * 4) == [[DOG]] * 4
    for sizes in ([correct, correct, scaled, scaled], [(300, 100)] * 4):
        with pytest.raises(InputError, match=r"\.xml says .*, but its image is 40×32"):
            read_with_stated_sizes(*sizes)


def test_pixel_origin_is_shared_by_all_splits(tmp_path):
    write_labeled_images(tmp_path / "train", "voc", ["a"], [DOG, ("cat", (-1, 0, 5, 5))])
    write_labeled_images(tmp_path / "val", "voc", ["b"])
    dogs = [next(iter(read_objects(tmp_path, split).values()))[-1] for split in ("train", "val")]
    assert dogs == [("dog", (5, 9, 15, 11))] * 2
