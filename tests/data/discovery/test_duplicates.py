"""Finding files with equal bytes."""

import random

import pytest

from detr_plugins.data.discovery import duplicates

from ...support.labeled_data import write_file


@pytest.mark.parametrize("seed", range(5))
def test_originals_are_the_first_files_with_equal_bytes(seed, tmp_path):
    rng = random.Random(seed)
    contents_by_path = {}
    for index in range(30):
        content = bytearray(rng.choice([20_000, 20_001]))
        content[rng.choice([0, 10_000, -1])] = rng.randrange(2)
        contents_by_path[str(write_file(tmp_path / f"{index}.png", content))] = content
    paths = list(contents_by_path)
    contents = list(contents_by_path.values())
    first_paths = [paths[contents.index(content)] for content in contents]
    expected = {
        path: first for path, first in zip(paths, first_paths, strict=True) if path != first
    }
    assert duplicates.find_originals(paths) == expected


def test_files_are_opened_only_if_their_sizes_are_equal(tmp_path, monkeypatch):
    def record_open(path):
        opened_paths.append(path)
        return open(path, "rb")

    opened_paths = []
    monkeypatch.setattr(duplicates, "_open_content", record_open)
    paths = [str(write_file(tmp_path / f"{text}.png", text)) for text in ("a", "bb", "cc")]
    assert not duplicates.find_originals(paths)
    assert opened_paths == paths[1:]
