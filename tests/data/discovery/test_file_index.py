"""Indexing the files below a data root."""

from ...support.labeled_data import read_stems, write_labeled_images


def test_symlinked_directories_are_followed_once(tmp_path):
    write_labeled_images(tmp_path / "data/day", "voc", 2)
    write_labeled_images(tmp_path / "disk", "voc", 1)
    for name, target in (("latest", "data/day"), ("more", "disk"), ("day/up", ".")):
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert read_stems(tmp_path / "data", "test") == ["day0", "day1", "disk0"]
