"""Inferring a split from the name of a file or directory."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache

from ...errors import InputError
from .file_index import FileIndex

# The keywords that name each split.
SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validate", "validation"),
    "test": ("test", "testing"),
}
UNSPLIT = "all"  # For data that names no split.
NO_SPLIT = "none"  # For labels that exist beside named splits, and belong to none of them.
_KEYWORD_PATTERNS = {
    split: re.compile(rf"(?<![a-z])({'|'.join(keywords)})(?![a-z])")
    for split, keywords in SPLITS.items()
}
# test2017, test_images and obj_test_data are unambiguously splits. test_tube may be a class.
_TEST_NAME_TOKEN = re.compile(
    r"test(ing)?|data|set|split|dev|obj|(image|img|photo|picture|frame|label|annotation|xml)s?|[\W\d_]"
)


def parse_split_name(name: str) -> str:
    """Return the split that has the whole of `name` as a keyword, or `UNSPLIT`."""
    return next((split for split, keywords in SPLITS.items() if name.lower() in keywords), UNSPLIT)


def find_split(*names: str) -> str:
    """Return the split of the last of `names` that contains a keyword, or `UNSPLIT`."""
    for name in reversed(names):
        for split, pattern in _KEYWORD_PATTERNS.items():
            if pattern.search(name.lower()):
                return split
    return UNSPLIT


def _is_unambiguous(name: str) -> bool:
    """Return whether `name` must be a split. Like `test_tube`, `train` may be a class."""
    split = find_split(name)
    return split == "val" or (split == "test" and not _TEST_NAME_TOKEN.sub("", name.lower()))


def get_unambiguous_split(names: Iterable[str]) -> str:
    """Return the split of a path's outermost name with a keyword if unambiguous, or `NO_SPLIT`."""
    name = next((name for name in names if find_split(name) != UNSPLIT), "")
    return find_split(name) if _is_unambiguous(name) else NO_SPLIT


def _select_split_names(
    parent: str, names: Collection[str], other_names: Collection[str], is_within_split: bool
) -> set[str]:
    """Return those of `names` that are splits.

    Args:
        parent: The directory that contains both groups, for the error message.
        names: The subdirectories with a split keyword.
        other_names: The subdirectories without one.
        is_within_split: Whether `parent` belongs to a split already.
    """
    unambiguous_names = set(filter(_is_unambiguous, names))
    splits = set(map(find_split, names))
    is_confirmed = "train" in splits and (
        unambiguous_names or (not other_names and len(splits) > 1)
    )
    if is_confirmed or len(unambiguous_names) == len(names) or not (other_names or is_within_split):
        return set(names)
    if is_within_split:
        return unambiguous_names
    ambiguous_name = min(set(names) - unambiguous_names)
    raise InputError(
        f"Is {os.path.join(parent, ambiguous_name)} the {find_split(ambiguous_name)} split, or a "
        f"directory like {min(other_names)} beside it? To read them all, rename it, or pass each "
        "directory as a separate --data. To read it as a split, move the others into splits too, or "
        "out of the data directory."
    )


def make_split_resolver(
    file_index: FileIndex, labeled_directories: Iterable[str]
) -> Callable[[str], str]:
    """Return a function from any directory to its split.

    An ambiguous name is resolved by its siblings on the paths of `labeled_directories`.
    """
    # Both are keyed by the path components of the parent directory.
    keyword_names: dict[tuple, set[str]] = defaultdict(set)
    other_names: dict[tuple, set[str]] = defaultdict(set)
    for parts in map(file_index.get_relative_parts, set(labeled_directories)):
        for depth, name in enumerate(parts):
            if find_split(name) != UNSPLIT:
                keyword_names[parts[:depth]].add(name)
            elif find_split(*parts[depth:]) == UNSPLIT:
                other_names[parts[:depth]].add(name)

    @cache
    def get_split_names(parts: tuple[str, ...], is_within_split: bool) -> set[str]:
        parent = os.path.join(file_index.root, *parts)
        return _select_split_names(
            parent, keyword_names[parts], other_names[parts], is_within_split
        )

    @cache
    def resolve_split(directory: str) -> str:
        split = UNSPLIT
        parts = file_index.get_relative_parts(directory)
        for depth, name in enumerate(parts):
            if name in keyword_names[parts[:depth]]:
                determines_split = name in get_split_names(parts[:depth], split != UNSPLIT)
            else:
                determines_split = split == UNSPLIT or _is_unambiguous(name)
            if determines_split:
                split = find_split(name)
        return split

    return resolve_split
