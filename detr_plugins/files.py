"""Finding, identifying and hashing files."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

type Paths = str | os.PathLike | Sequence[str | os.PathLike]  # One path, or several.


def as_paths(paths: Paths) -> tuple[Path, ...]:
    """Convert each path through `str`, because --cfg-options parses the name 2024 as a number."""
    path_list = paths if isinstance(paths, (list, tuple)) else [paths]
    return tuple(Path(str(path)).expanduser() for path in path_list)


def get_cache_directory(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "detr_plugins", name)


def read_header(path: str | Path, byte_count: int = 4096) -> bytes:
    with open(path, "rb") as file:
        return file.read(byte_count)


def is_onnx(path: str | os.PathLike) -> bool:
    """Return whether `path` starts with ONNX's protobuf fields `ir_version` and `producer_name`."""
    if not os.path.isfile(path) or os.fspath(path).endswith(".safetensors"):
        return False
    return re.match(rb"\x08[\x01-\x7f]\x12", read_header(Path(path), 3)) is not None


def hash_files(*paths: Path) -> str:
    """Return the hexadecimal SHA-256 of the concatenated contents of `paths`."""
    content_hash = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**22):
                content_hash.update(block)
    return content_hash.hexdigest()


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


class DirectoryEntries(NamedTuple):
    """The paths in one directory, sorted by name."""

    files: list[str]
    directories: list[str]  # Including the symbolic links to directories.
    hidden: list[str]  # Files and directories.
    is_readable: bool = True


def scan_directory(directory: str) -> DirectoryEntries:
    """List one directory. One without read permission, such as lost+found, has no entries."""
    entries = DirectoryEntries([], [], [], os.access(directory, os.R_OK | os.X_OK))
    if entries.is_readable:
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            # Unlike `entry.is_dir`, `os.path.isdir` accepts a link that cannot be resolved.
            is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if is_hidden(entry.name):
                entries.hidden.append(entry.path)
            elif is_directory:
                entries.directories.append(entry.path)
            else:
                entries.files.append(entry.path)
    return entries


def walk_directory(root: str, follow_links: bool) -> Iterator[tuple[str, DirectoryEntries]]:
    """Yield `root` and its visible subdirectories depth first, and each real directory once."""
    visited = set()
    stack = [root]
    while stack:
        directory = stack.pop()
        real_path = os.path.realpath(directory)
        if real_path not in visited:
            visited.add(real_path)
            entries = scan_directory(directory)
            yield directory, entries
            subdirectories = reversed(entries.directories)
            stack += (path for path in subdirectories if follow_links or not os.path.islink(path))
