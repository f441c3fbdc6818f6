"""A directory is a split only if its name and its siblings make that unambiguous."""

import pytest

from detr_plugins.data.splits import DataFolder

from ...support.labeled_data import (
    LABEL_FORMATS,
    assert_rejected,
    read_objects,
    read_stems,
    write_labeled_images,
)


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
@pytest.mark.parametrize("ambiguous_name", ["train", "test_tube"])
def test_ambiguous_split_name_among_class_directories_is_rejected(
    label_format, ambiguous_name, tmp_path
):
    directories = [tmp_path / name for name in ("bus", "car", ambiguous_name)]
    for directory in directories:
        write_labeled_images(directory, label_format, 2)
    assert_rejected(tmp_path, f"Is .*{ambiguous_name} the .* split, or a directory like bus")
    assert len(read_objects(directories, "test")) == 6


def test_subdirectories_of_a_split_are_not_splits(tmp_path):
    for split in ("train", "val"):
        for name in ("bus", "train", "test_tube"):
            write_labeled_images(tmp_path / split / name, "voc", [split])
    assert DataFolder(tmp_path).splits == ["train", "val"]
    for split in ("train", "val"):
        assert read_stems(tmp_path, split) == [split] * 3
