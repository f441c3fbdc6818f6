"""Image lists assign splits first, and directories assign the rest."""

import pytest

from detr_plugins.data.splits import DataFolder

from ...support.labeled_data import (
    CAT,
    DOG,
    LABEL_FORMATS,
    YAML_NAMES,
    get_exclusion_reasons,
    read_objects,
    read_stems,
    write_file,
    write_labeled_images,
)


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_unassigned_directory_is_reported_and_read_as_a_second_root(
    label_format, tmp_path, run_command
):
    for name in ("train", "val", "round2"):
        write_labeled_images(tmp_path / name, label_format, 5)
    if label_format == "yolo":
        (tmp_path / "round2/classes.txt").unlink()
        write_file(tmp_path / "data.yaml", f"{YAML_NAMES}train: train\nval: val")
    assert "another --data" in get_exclusion_reasons(tmp_path)["round2/round20.png"]
    assert "round2" in run_command("check-data", tmp_path).splitlines()[-1]
    roots = [tmp_path, tmp_path / "round2"]
    assert len(read_objects(roots, "train")) + len(read_objects(roots, "val")) == 15
    assert not any(file.endswith(".png") for file in DataFolder(roots).get_file_report().excluded)


def test_listed_image_keeps_its_split_in_every_format(tmp_path):
    write_file(tmp_path / "data.yaml", f"{YAML_NAMES}train: day\nval: night")
    for name in ("day", "night"):
        write_labeled_images(tmp_path / name, "yolo", 1)
    write_labeled_images(tmp_path / "night", "voc", ["late"], [CAT])
    for data in (tmp_path, tmp_path / "data.yaml"):
        assert sorted(read_objects(data, "val").values()) == [[CAT], [DOG]]


def test_unlisted_test_directory_is_the_test_split(tmp_path):
    for name in ("train", "valid", "test", "test_tube"):
        write_labeled_images(tmp_path / name, "yolo", 2)
    write_file(tmp_path / "train.txt", "train/train0.png\ntrain/train1.png")
    write_file(tmp_path / "valid.txt", "valid/valid0.png")
    assert read_stems(tmp_path, "test") == ["test0", "test1"]
    assert read_stems(tmp_path, "val") == ["valid0"]
    assert "in no split" in get_exclusion_reasons(tmp_path)["valid/valid1.png"]
    assert "in no split" in get_exclusion_reasons(tmp_path)["test_tube/test_tube0.png"]
