import numpy as np
import pytest

from detr_plugins.data.near_duplicates import thumbnail_cache
from detr_plugins.data.near_duplicates.thumbnail_cache import load_thumbnails
from detr_plugins.data.splits import load_coco_file
from detr_plugins.image.near_duplicates import read_thumbnail

from ...support.labeled_data import write_file, write_labeled_images, write_unique_image


@pytest.fixture
def load_and_count(tmp_path, monkeypatch):
    """A function that checks the thumbnails of 4 images, and returns how many were decoded."""
    write_labeled_images(tmp_path / "data", "coco", ["a", "b", "c", "d"])
    decoded_paths = []

    def record_path(path):
        decoded_paths.append(path)
        return read_thumbnail(path)

    def load(selection=slice(None)):
        decoded_paths.clear()
        images = load_coco_file(tmp_path / "data/labels.json").images[selection]
        expected = [read_thumbnail(image.path) for image in images]
        np.testing.assert_array_equal(load_thumbnails(images), expected)
        return len(decoded_paths)

    monkeypatch.setattr(thumbnail_cache, "get_cache_directory", lambda name: tmp_path / "cache")
    monkeypatch.setattr(thumbnail_cache, "read_thumbnail", record_path)
    return load


def test_only_new_content_is_decoded(load_and_count, tmp_path):
    assert load_and_count(slice(3)) == 3
    assert load_and_count(slice(2, 4)) == 1
    assert load_and_count() == 0
    write_unique_image(tmp_path / "data/b.png")
    assert load_and_count() == 1


@pytest.mark.parametrize("byte_count", [0, 50, 5000])
def test_truncated_cache_file_is_replaced(byte_count, load_and_count, tmp_path):
    load_and_count()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:byte_count])
    assert [load_and_count(), load_and_count()] == [4, 0]


def test_thumbnails_load_without_a_writable_cache(load_and_count, tmp_path):
    write_file(tmp_path / "cache")
    assert [load_and_count(), load_and_count()] == [4, 4]
