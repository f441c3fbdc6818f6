"""Walking directories."""

import os

import pytest

from detr_plugins.files import walk_directory


@pytest.mark.parametrize(
    ("follow_links", "linked_files"), [(False, []), (True, ["link/linked.txt"])]
)
def test_walk_is_sorted_and_lists_each_visible_file_once(follow_links, linked_files, tmp_path):
    root = tmp_path / "root"
    for name in ("z.txt", "b/2.txt", "b/1.txt", "a/3.txt", ".git/4.txt", "../outside/linked.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "b/cycle").symlink_to(root)
    (root / "loop").symlink_to(root / "loop")
    paths = [
        os.path.relpath(path, root)
        for _, entries in walk_directory(str(root), follow_links)
        for path in entries.files
    ]
    assert paths == ["loop", "z.txt", "a/3.txt", "b/1.txt", "b/2.txt", *linked_files]
