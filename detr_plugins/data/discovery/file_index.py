"""An index of a data directory's files. Paths are absolute strings, as there may be millions."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from ...files import DirectoryEntries, scan_directory, walk_directory
from ...image.decode import IMAGE_SUFFIXES


def get_stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def is_within(path: str, directory: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(directory, ""))


def iterate_ancestors(directory: str) -> Iterator[str]:
    """Yield `directory` itself, and then its parents from the innermost."""
    yield directory
    yield from map(str, Path(directory).parents)


def _is_run_directory(directory: str, entries: DirectoryEntries) -> bool:
    """Return whether `directory` is a run's `work_dir`, or mmengine's log directory in one."""
    name = os.path.basename(directory)
    markers = ["vis_data", "last_checkpoint"]
    if re.fullmatch(r"\d{8}_\d{6}", name):  # mmengine names the log directory by a timestamp.
        markers.append(f"{name}.log")
    paths = [*entries.files, *entries.directories]
    return any(os.path.join(directory, marker) in paths for marker in markers)


class FileIndex:
    """Every file below `root` that is not hidden. Each directory is scanned once.

    Args:
        root: A directory, or a file. The index of a file grows by the directories that it refers to.
        other_roots: The other data paths of the run. Those below `root` are skipped, because each
            has a separate index.
    """

    def __init__(self, root: Path, other_roots: Collection[Path] = ()) -> None:
        root_path = os.path.abspath(root)
        self.root_file = root_path if root.is_file() else None
        self.root = os.path.dirname(root_path) if self.root_file else root_path
        self.other_roots = {os.path.abspath(path) for path in other_roots} - {root_path}
        self.files: dict[str, None] = {root_path: None} if self.root_file else {}  # An ordered set.
        self.run_files: list[str] = []  # In run directories, which are never data.
        self.listed_splits: dict[str, str] = {}  # By image, from the image lists of any format.
        self._files_by_suffix: dict[str, list[str]] = defaultdict(list)
        self._images_by_directory: dict[str, list[str]] = {}
        self._subdirectories: dict[str, list[str]] = {}
        self._get_real_path = cache(os.path.realpath)
        if not self.root_file:
            self.add_directory(self.root)

    def add_directory(
        self, directory: str, recursive: bool = True, _ancestors: tuple[str, ...] = ()
    ) -> None:
        """Index `directory` unless it is indexed. Follow symbolic links, except to an ancestor."""
        real_path = self._get_real_path(directory)
        if not os.path.isdir(directory) or any(is_within(path, real_path) for path in _ancestors):
            return
        if directory not in self._subdirectories:
            self._add_entries(directory, detect_run=bool(_ancestors))
        if recursive:
            for subdirectory in self._subdirectories[directory]:
                self.add_directory(subdirectory, recursive, (*_ancestors, real_path))

    def _add_entries(self, directory: str, detect_run: bool) -> None:
        self._subdirectories[directory] = []
        self._images_by_directory[directory] = []
        entries = scan_directory(directory)
        if not entries.is_readable:
            self.files[directory] = None
            return
        if detect_run and _is_run_directory(directory, entries):
            for _, run_entries in walk_directory(directory, follow_links=False):
                self.run_files += run_entries.files
            return
        self._subdirectories[directory] = [
            path for path in entries.directories if path not in self.other_roots
        ]
        for path in entries.files:
            if path in self.other_roots or path == self.root_file:
                continue
            suffix = os.path.splitext(path)[1].lower()
            self.files[path] = None
            if suffix in IMAGE_SUFFIXES:
                self._images_by_directory[directory].append(path)
            else:
                self._files_by_suffix[suffix].append(path)

    def get_files(self, *suffixes: str) -> list[str]:
        """Return the files, other than images, that have one of the lowercase `suffixes`."""
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, ())]

    def get_images(self) -> list[str]:
        return [image for images in self._images_by_directory.values() for image in images]

    def find_images_under(self, directory: str) -> list[str]:
        """Return the images at any depth below `directory`, and index it if it is not indexed."""
        self.add_directory(directory)
        images: list[str] = []
        stack = [directory]
        while stack:
            current_directory = stack.pop()
            images += self._images_by_directory.get(current_directory, ())
            stack += reversed(self._subdirectories.get(current_directory, ()))
        return images

    def has_file(self, path: str) -> bool:
        """Return whether `path` exists, even outside the index or under an equivalent spelling."""
        return path in self.files or os.path.isfile(path)

    def get_relative_parts(self, directory: str) -> tuple[str, ...]:
        """Return the path components of `directory`, relative to the root if they share a drive."""
        path = Path(directory)
        root = Path(self.root)
        return (path.relative_to(root, walk_up=True) if path.anchor == root.anchor else path).parts
