"""YOLO's class names, from a data set YAML or from a text file with one name on each line."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...errors import RECORD_ERRORS, InputError
from ...structures.class_names import as_class_name
from ...text_files import decode_text, read_lines
from ..discovery.file_index import FileIndex, is_within, iterate_ancestors

MAX_CLASSES = 100_000
YAML_SUFFIXES = (".yaml", ".yml")
CLASS_LIST_SUFFIXES = (".names", ".labels", ".txt")
CLASSES_FILE = "classes.txt"
_NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")


class ClassList(NamedTuple):
    file: str
    names: list[str]  # A blank line is an empty name.
    has_keypoints: bool = False  # The YAML has `kpt_shape`.
    is_generated: bool = False  # The YAML has only `nc`.


def is_class_list(file: str) -> bool:
    return file.lower().endswith((os.sep + CLASSES_FILE, ".names", "_darknet.labels"))


def _is_yaml(file: str) -> bool:
    return file.lower().endswith(YAML_SUFFIXES)


def _read_dataset_yaml(file: str) -> dict[str, Any] | None:
    """Return the file's non-null entries, or None if it describes a network or anything else."""
    content = Path(file).read_bytes()
    if not re.search(r"\b(names|nc)\b", decode_text(content, errors="replace")):
        return None
    try:
        # BaseLoader keeps every scalar a string, because a class may be named no or 007.
        document = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(document, dict) or "backbone" in document:
        return None
    document = {key: value for key, value in document.items() if value not in _NULL_VALUES}
    return document if {"names", "nc"} & set(document) else None


def find_dataset_yaml(file_index: FileIndex) -> tuple[str, dict[str, Any]] | None:
    """Return the path and content of the data set YAML that is the root, or is directly in it."""
    if file_index.root_file:
        files = [file_index.root_file]
    else:
        files = file_index.get_files(*YAML_SUFFIXES)
        files = [file for file in files if os.path.dirname(file) == file_index.root]
    documents = {file: document for file in files if (document := _read_dataset_yaml(file))}
    if len(documents) > 1:
        raise InputError(
            f"{file_index.root} has several data set YAML files: {', '.join(documents)}. "
            "Pass one of them as the data."
        )
    return next(iter(documents.items()), None)


def _parse_yaml_classes(file: str, document: dict) -> ClassList:
    try:
        class_count = int(document["nc"]) if document.get("nc") else None
        if class_count is not None and class_count > MAX_CLASSES:
            raise ValueError(f"nc is {class_count:,}, which is over the limit of {MAX_CLASSES:,}")
        names = document.get("names") or [f"class_{index}" for index in range(class_count or 0)]
        if isinstance(names, dict):
            names_by_index = {int(key): name for key, name in names.items()}
            names = [names_by_index[index] for index in range(len(names_by_index))]
        if not isinstance(names, list) or class_count not in (None, len(names)):
            raise ValueError(f"nc is {class_count}, but names is {str(names)[:200]}")
        return ClassList(
            file,
            list(map(as_class_name, names)),
            has_keypoints="kpt_shape" in document,
            is_generated=not document.get("names"),
        )
    except RECORD_ERRORS as error:
        cause = f"names lacks the class index {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file}: {cause}.") from error


def _read_class_list(file: str) -> ClassList | None:
    if _is_yaml(file):
        document = _read_dataset_yaml(file)
        return _parse_yaml_classes(file, document) if document else None
    names = [as_class_name(line) if line.strip() else "" for line in read_lines(file)]
    while names and not names[-1]:
        names.pop()
    return ClassList(file, names) if names else None


def _check_indices_agree(primary: ClassList, other_lists: list[ClassList], directory: str) -> None:
    """Reject a class that has one index in `primary`, and another in one of `other_lists`."""
    indices = {name: index for index, name in enumerate(primary.names)}
    for other_list in other_lists:
        for index, name in enumerate(other_list.names):
            if name and name in indices and primary.names[index : index + 1] != [name]:
                raise InputError(
                    f"{name!r} is class {indices[name]} in {primary.file}, and {index} in "
                    f"{other_list.file}. Both apply to {directory}. Delete the wrong file, or give "
                    "each directory its own class list and its own --data."
                )


def _check_not_rewritten(class_lists: list[ClassList], directory: str) -> None:
    """Reject a `classes.txt` in `directory` that contradicts the first YAML in `class_lists`.

    labelImg rewrites that file from its own list on each save, and numbers the saved rows by it.
    """
    path = os.path.join(directory, CLASSES_FILE)
    yaml_list = next((item for item in class_lists if _is_yaml(item.file)), None)
    text_list = next((item for item in class_lists if item.file == path), None)
    if yaml_list is None or yaml_list.is_generated or text_list is None:
        return
    for index, (expected, actual) in enumerate(zip(yaml_list.names, text_list.names, strict=False)):
        if actual and actual.casefold() != expected.casefold():
            raise InputError(
                f"Class {index} is {expected!r} in {yaml_list.file}, and {actual!r} in {path}. "
                f"labelImg rewrites {CLASSES_FILE}, unless it is started as `labelImg images "
                f"labels/{CLASSES_FILE} labels`. Correct the class indices in the files that it "
                "saved, and then the wrong list."
            )


class ClassListFinder:
    """Finds the class list of a label directory: `yaml_file`, or else the nearest one above it."""

    def __init__(self, file_index: FileIndex, yaml_file: str | None) -> None:
        self._file_index = file_index
        self._read_class_list = cache(_read_class_list)
        self._yaml_list = _read_class_list(yaml_file) if yaml_file else None
        self.used_files = {yaml_file: None} if yaml_file else {}  # An ordered set.
        files = file_index.get_files(*YAML_SUFFIXES, *CLASS_LIST_SUFFIXES)
        # A subdirectory that has its own --data keeps the class names of the enclosing data set.
        for other_root in file_index.other_roots:
            if is_within(file_index.root, other_root):
                files += [entry.path for entry in os.scandir(other_root) if entry.is_file()]
        self._files_by_directory: dict[str, list[str]] = defaultdict(list)
        for file in files:
            if is_class_list(file) or _is_yaml(file):
                self._files_by_directory[os.path.dirname(file)].append(file)

    def _read_directory(self, directory: str) -> list[ClassList]:
        files = self._files_by_directory.get(directory, ())
        if self._yaml_list and directory == os.path.dirname(self._yaml_list.file):
            files = [file for file in files if not _is_yaml(file)]
        return list(filter(None, map(self._read_class_list, files)))

    def find_class_list(self, label_directory: str, image_directory: str) -> ClassList | None:
        """Search the ancestors of both directories, nearest first. The labels' ancestor wins a tie."""
        ancestors = [*iterate_ancestors(label_directory), *iterate_ancestors(image_directory)]
        directories = sorted(dict.fromkeys(ancestors), key=len, reverse=True)
        lists_by_directory = list(filter(None, map(self._read_directory, directories)))
        ancestor_lists = [item for class_lists in lists_by_directory for item in class_lists]
        if self._yaml_list:
            candidates = [self._yaml_list, *ancestor_lists]
        elif lists_by_directory:
            candidates = lists_by_directory[0]
        else:  # Darknet keeps the list in a sibling of the image directories.
            candidates = [
                class_list
                for directory in self._files_by_directory
                if len(self._file_index.get_relative_parts(directory)) < 2
                for class_list in self._read_directory(directory)
            ]
        if not candidates:
            return None
        primary, *other_lists = candidates
        _check_not_rewritten(candidates + ancestor_lists, label_directory)
        _check_indices_agree(primary, other_lists, label_directory)
        self.used_files |= dict.fromkeys(candidate.file for candidate in candidates)
        # A labeling tool appends a new class to its own list, and not to the YAML.
        extensions = (
            item for item in candidates if item.names[: len(primary.names)] == primary.names
        )
        longest = max(extensions, key=lambda class_list: len(class_list.names))
        return longest._replace(has_keypoints=primary.has_keypoints)
